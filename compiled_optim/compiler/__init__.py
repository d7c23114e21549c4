"""Traces a rule, schedules its sums and cuts it into stages. It touches no real tensor."""
