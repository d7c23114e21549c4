"""Tests of the command line tool and of what it is made of."""
