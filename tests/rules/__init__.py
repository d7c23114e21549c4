"""The parts that several rules share: transforms and cautious decay."""
