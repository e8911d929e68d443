"""Finding the passages of an answer that say that something was done."""
