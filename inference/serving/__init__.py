"""A local model behind the container contracts of SageMaker and Vertex AI."""
