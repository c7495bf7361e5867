"""One file for each value of `general.architecture`, named after it, with `build(model: Source) -> Graph`."""
