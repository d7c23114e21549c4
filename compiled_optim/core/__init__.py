"""`RuleOptimizer`, and what every optimizer can do: clip, average, wrap and step in backward."""
