"""The server that puts a local model behind the container contracts of SageMaker and Vertex AI."""
