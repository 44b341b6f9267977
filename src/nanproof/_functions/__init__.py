"""The mathematics, written once, with no framework named."""
