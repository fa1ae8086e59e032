"""The rule language, and the one checker that calls, `infer` and graphs share."""
