"""RabbitMQ setup for a run: users, certificates and the local broker."""
