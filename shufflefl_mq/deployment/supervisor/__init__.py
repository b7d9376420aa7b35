"""Process supervision with supervisord."""
