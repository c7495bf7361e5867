"""Steering by signs that are only yes or no: Android's moderate status, and steps that have grown slower."""

import statistics

WINDOW = 10.0  # seconds of steps that make one measurement
SLOWER = 1.15  # than the best window: the phone may be throttling
RECOVERED = 0.93  # of the step time at which resting began: so it was heat
SUDDEN = 0.75  # of the last window's step time: a throttle does not lift so fast
TRIAL_SECONDS = 150.0  # of resting, after which no recovery means that it was not
QUIET_SECONDS = 600.0  # after a false alarm; doubles with each
LOWEST = 0.5
FALL, RISE = 0.004, 0.001  # of the duty, a second


class Slowdown:
    """A longer context or another app also slows a step. So resting is a trial, given up unless the speed returns."""

    def __init__(self) -> None:
        self.ceiling = 1.0
        self.steps: list[tuple[int, float]] = []  # the sequences in each, and its seconds
        self.sequences = 1  # in most steps of the last window; only steps of one size are compared
        self.window = 0.0
        self.best = float("inf")
        self.last = 0.0  # the last window's step time
        self.slow_windows = 0
        self.reply_windows = 0
        self.shortened = False  # whether a long reply has just given way to another, with a shorter context
        self.worst = 0.0  # step time in the present trial; 0 outside one
        self.trial = 0.0
        self.quiet = 0.0
        self.false_alarms = 0

    def update(self, elapsed: float, step_seconds: float | None, warned: bool, sequences: int = 1) -> float:
        """The highest duty to allow. `step_seconds` is None where speed is not to be judged."""
        self.quiet -= elapsed
        if self.worst:
            self.trial += elapsed
            if self.trial > TRIAL_SECONDS:
                self.give_up()
        if step_seconds is not None and self.quiet <= 0:
            self.steps.append((sequences, step_seconds))
            self.window += elapsed
            if self.window >= WINDOW and len(self.steps) >= 8:
                usual = statistics.mode(size for size, _ in self.steps)
                if usual != self.sequences:
                    self.sequences, self.best, self.worst, self.slow_windows = usual, float("inf"), 0.0, 0
                # The quicker steps are those with no draft to check and no other process in the way.
                alike = sorted(seconds for size, seconds in self.steps if size == usual)
                self.judge(alike[len(alike) // 8])
                self.steps, self.window = [], 0.0
        change = -FALL if warned or self.worst else RISE
        self.ceiling = min(1.0, max(LOWEST, self.ceiling + change * elapsed))
        return self.ceiling

    def judge(self, step: float) -> None:
        self.best = min(self.best, step)
        self.slow_windows = self.slow_windows + 1 if step > self.best * SLOWER else 0
        if self.worst and step < self.worst * RECOVERED:
            self.worst, self.slow_windows = 0.0, 0
            if self.shortened or step < self.last * SUDDEN:
                self.give_up()
        elif self.worst:
            self.worst = max(self.worst, step)
        elif self.slow_windows >= 3:
            self.worst, self.trial = step, 0.0
        self.last, self.shortened = step, False
        self.reply_windows += 1

    def new_prompt(self) -> None:
        self.shortened |= self.reply_windows >= 3
        self.reply_windows = 0

    def give_up(self) -> None:
        self.quiet = QUIET_SECONDS * 2**self.false_alarms
        self.false_alarms += 1
        self.best, self.worst, self.ceiling = float("inf"), 0.0, 1.0
