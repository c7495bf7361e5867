"""What the commands and the server do with a model: saved chats, batch jobs, benchmarks and the doctor."""
