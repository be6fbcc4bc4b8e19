"""Writes and reads a run's folder in `state_dir`. tests/data has a sample of each format.

    run-261225-052830-358d476b5/      mode 0700; the id is the start in UTC, and a random part
      alive                           a lease (base/lease.py), removed when the run ends
      status.json                     replaced about three times a second; see docs/monitoring.md
      events.jsonl                    one JSON object a line. A kill may tear the last
      logs/TASK/ATTEMPT.RANK.OFFSET   see task_logs.py
      commands/ID, answers/ID         see commands.py

This is format 3. Format 2 has no parameters, results or restored tasks, and does not say how a run
ended. Format 1 has no labels, reports or logs either, and its status may lack `arguments`, the
SLURM fields, `cancelled`, `checkpoint`, `more_jobs` and `lost`.

Each event has the key `event`, and the fields below. Those in brackets are there if they apply.

run        time, run, name, directory, script, arguments, slurm_job, slurm_array_element, gpus
job        time, job, function
tasks      Submitted tasks: job, and the lists indices, labels, parameters, [keys]. Parameters and
           results are each null, a value or a flat object. A number that is not finite is a list,
           such as ["nan"]. The event may follow others about the same tasks.
restored   The same for tasks from a checkpoint, with the lists results and saved_by (run ids).
ran        Successful attempts of one runner: job, host, gpus, time, the lists indices, after_us
           (each start, after `time`), took_us and results, [gpu_memory, rank, attempt, ranks_left]
span       Replaces `ran` in a very long run: job, host, gpus, index (the first), count, start, end
attempt    One that did not succeed: job, index, attempt, host, gpus, start, end, message,
           traceback, exit_status, outcome (retried, failed, interrupted, cancelled, lost),
           [rank, gpu_memory]
ended      A task without a result: job, index (null for the rest of the job), outcome, message,
           exit_status. Without that, `wait` gives 1.
labels     job, and the lists indices and labels, for tasks that report, fail or are slow
report     time, job, index, attempt, rank, step, metrics. Numbers that are not finite are texts.
stop       The first report that `on_report` answered with True: time, job, index, attempt, step
priority   time, job, index, priority
gpu        time, gpu, state (usable, drained, occupied, quarantined, lost), reason
lost       time, host, pes, message
allocation A SLURM job of a pool with `allocations` has changed: time, allocation (the request's
           number), job, state (asked, queued, starting, running, ending, ended), reason,
           seconds_left, [gpus, when its hosts join], [how, when it has ended: refused, time limit,
           preempted, cancelled, failed, released]. The `run` event of such a pool has no GPUs.
end        time. A killed run has none.

`tasks_full`, `reports_full` and `full` each say that one part of the log (events.py) is full.
"""
