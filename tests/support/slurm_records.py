"""Run records of a pool with allocations, whose events and status come from the real scheduler."""

from charm_gpusched.base.model.slurm_jobs import SlurmEnd
from charm_gpusched.scheduler import messages as m

from .records import MadeUpRun
from .slurm_simulation import SlurmSimulation


class RecordedSimulation(SlurmSimulation):
    def __init__(self, state_dir, most, **options):
        super().__init__(most, **options)
        self.run = MadeUpRun(state_dir, gpus=())

    def publish(self):
        self.run.status |= self.status()
        self.run.publish(self.now)
        return self.run.status

    def wait(self, seconds):
        self.now += seconds
        self.tell(m.Tick(self.now))

    def finish_after(self, seconds):
        """Let every running task end after that time."""
        began = self.now
        self.pass_time(seconds)
        for runner in self.busy():
            self.finish(runner, seconds)
            reports = self.events[self.processes[runner].pe]
            reports[-1] = reports[-1]._replace(starts=[began], ends=[self.now])
        self.settle()

    def _carry_out(self, out):
        self.run.replay({"time": self.now, **event} for event in out.log)
        super()._carry_out(out)


def three_jobs(state_dir, reason="Priority"):
    """After 100 s, job 1 has been preempted, job 2 runs, and job 3 waits for that reason.

    Job 1 was held from 10 to 30 s, and job 2 since 60 s. Each was busy but for its first 10 s.
    """
    sim = RecordedSimulation(state_dir, 2, limit=600)
    sim.submit(9, progress=True)
    sim.pass_time(1)
    sim.queue(1, "Resources")
    for number, start, seconds in (1, 10, 10), (2, 60, 30):
        sim.pass_time(start - int(sim.now))
        sim.grant(number)
        sim.join(number)
        sim.pass_time(10)
        sim.begin(number)
        sim.settle()
        sim.finish_after(seconds)
        if number == 1:
            sim.end(1, SlurmEnd.PREEMPTED)
    sim.queue(3, reason)
    sim.publish()
    return sim
