"""Tables, queries and the batching writer."""
