"""The broker interface, with RabbitMQ and in-process implementations."""
