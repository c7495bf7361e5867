"""Battery and heat sensors, and the governor that paces a run by them."""
