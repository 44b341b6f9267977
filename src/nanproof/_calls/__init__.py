"""What every call does before its formula runs: arguments, value checks, dispatch and rows."""
