"""Jobs and calls."""

import threading

import pytest
from support import LONG

import oncewire


def test_jobs_are_completed_retried_and_rejected(near, far, tmp_path):
    queue, jobs = near.queue("q", tmp_path, "p", attempts=2), near.producer("p")
    worker = far.worker("q")
    job_id = jobs.append_job("7", key="k", headers={"h": "v"}, priority=3)
    with pytest.raises(KeyError), worker.next(LONG) as job:
        assert (job.id, job.key, job.headers["h"], job.attempt) == (job_id, b"k", b"v", 1)
        raise KeyError("not yet")
    worker.next(LONG).release()
    job = worker.next(LONG)
    assert (job.payload, job.attempt) == (b"7", 2)
    job.renew().wait(LONG)
    job.complete("49").wait(LONG)
    assert queue.result(job_id, LONG) == b"49"
    with pytest.raises(oncewire.ClosedError, match="settled already"):
        job.complete()

    job_id = jobs.append_job("seven")
    worker.next(LONG).reject("not a number")
    with pytest.raises(oncewire.JobError, match="not a number"):
        queue.result(job_id, LONG)
    worker.drain(LONG)
    assert list(worker) == []


def test_a_call_gets_its_reply_or_the_services_exception(near, far):
    service, caller = near.service("halve"), far.caller("halve")

    def serve():
        for request in service:
            try:
                with request:
                    request.reply(str(int(request.payload) // 2))
            except ValueError:
                pass

    thread = threading.Thread(target=serve)
    thread.start()
    assert caller.call("14", timeout=LONG) == b"7"
    with pytest.raises(oncewire.CallError, match="ValueError"):
        caller.call("tea", timeout=LONG)
    service.close()
    thread.join()
    with pytest.raises(oncewire.NotRunError, match="no worker"):
        far.caller("nobody").call("", timeout=0.01)
