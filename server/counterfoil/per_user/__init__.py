"""The accounts that people connect at sources with `per_user`."""
