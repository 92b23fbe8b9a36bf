"""SGLang's scheduler over gRPC. It takes and gives token ids, so the tokenizer runs in the worker."""
