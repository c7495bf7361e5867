"""Pictures: reading them as phones save them, and cutting them into the tiles that an encoder takes."""
