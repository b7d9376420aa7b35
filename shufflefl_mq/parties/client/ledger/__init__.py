"""The clients' durable state: budgets, stored reports and the binding of persons to keys."""
