"""Where weights, state and hyper-parameters lie, and the tables that say so."""
