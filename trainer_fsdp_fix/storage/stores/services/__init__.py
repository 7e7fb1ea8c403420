"""Works out from the user's variables and profiles how to reach S3, Google Cloud Storage and Azure Blob Storage."""
