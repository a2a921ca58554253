"""A user's own table: `files` finds its cells, `notation` reads them, and `encoding` makes inputs of them."""
