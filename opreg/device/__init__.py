"""Array families and the backend registry, which graphs and dispatch both build on."""
