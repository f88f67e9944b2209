"""Reading a site's data, agreeing on one schema for it, and encoding it as tensors."""
