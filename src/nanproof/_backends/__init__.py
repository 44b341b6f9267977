"""One module a framework. `base.Backend` says what each must offer."""
