"""The exact oracle. It is written from the rules, in mpmath, and shares no code with nanproof."""
