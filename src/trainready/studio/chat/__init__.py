"""The Chat view's server side: conversations, and the models that answer them."""
