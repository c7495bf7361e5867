"""What drafts have done for a reply."""

from dataclasses import dataclass


@dataclass
class Tally:
    drafted: int = 0  # tokens that the model checked
    accepted: int = 0
    plain_steps: float = 0.0  # the time that its tokens would have taken without drafts, by the measured costs
    steps: float = 0.0  # and the time that they took, with the drafting

    @property
    def gain(self) -> float:
        """The speed, against that without drafts."""
        return self.plain_steps / self.steps if self.steps else 1.0

    def __str__(self) -> str:
        share = f" ({self.accepted / self.drafted:.0%})" if self.drafted else ""
        return f"{self.accepted} of {self.drafted} drafted tokens accepted{share}, about {self.gain:.2f}x the speed"
