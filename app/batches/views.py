"""Files and batches as OpenAI's API shows them. Times are whole Unix seconds."""

import msgspec

from app.batches.records import Batch, File
from tasks.engine import Json
from tasks.queue.records import Usage

_ENDS = ("completed", "failed", "expired", "cancelled")


def file_view(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": _seconds(file.created),
        "expires_at": _seconds(file.expires),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def batch_view(batch: Batch) -> Json:
    usage, problems = batch.usage or Usage(), [msgspec.structs.asdict(each) for each in batch.problems]
    ends = {f"{end}_at": _seconds(batch.ended) if batch.status == end else None for end in _ENDS}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "status": batch.status,
        "input_file_id": batch.input.id,
        "output_file_id": batch.output.id if batch.ended and batch.output.chunks else None,
        "error_file_id": batch.failures.id if batch.ended and batch.failures.chunks else None,
        "completion_window": batch.completion_window,
        "created_at": _seconds(batch.created),
        "expires_at": _seconds(batch.deadline),
        "in_progress_at": _seconds(batch.started),
        "finalizing_at": _seconds(batch.finalizing),
        "cancelling_at": _seconds(batch.cancelling),
        **ends,
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "errors": {"object": "list", "data": problems} if problems else None,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "metadata": msgspec.json.decode(batch.metadata or "null"),
        "waiting": batch.waiting,
        "webhook_url": batch.webhook_url,
    }


def list_view(items: list[Json], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}


def _seconds(milliseconds: int | None) -> int | None:
    return milliseconds // 1000 if milliseconds else None
