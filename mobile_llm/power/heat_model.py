"""A running estimate of how this phone heats, and the duty that brings it to its limit without passing it.

A sensor trails the heat by a minute or more, so steering by the reading alone overshoots and then swings. A Kalman
filter instead follows four values, with temperatures in degrees above the limit:

    body' = heating * duty - (body - resting) / COOLING_SECONDS
    sensor' = (body - sensor) / SENSOR_SECONDS

Whatever the model leaves out (the screen, a charger, the sun) ends up in `resting`.
"""

import math

import numpy as np

BODY, SENSOR, HEATING, RESTING = range(4)

# Chosen on the simulated phone's tuning seeds.
COOLING_SECONDS = 840.0
SENSOR_SECONDS = 100.0
APPROACH_SECONDS = 120.0  # the time constant with which the body is brought to the limit
FIRST_HEATING = 0.027  # degrees a second at full duty, until this phone's is learnt
HEATING_DOUBT = 0.02
RESTING_DOUBT = 2.8
RESTING_DRIFT = 0.09  # degrees in a second, as a random walk
BODY_DRIFT = 0.013
NOISE = 1.1  # of a second's worth of readings, which repeat and are rounded
LEAST_HEATING = 0.01
AIM = 0.3  # of the one degree over the limit that is allowed: in a warm room it is worth several percent of speed
CAUTION = 0.5  # degrees by which the aim is lower at first, while little is known
CAUTION_SECONDS = 600.0


class HeatModel:
    def __init__(self, excess: float) -> None:
        self.state = np.array([excess, excess, FIRST_HEATING, excess - 2])
        self.caution = CAUTION
        self.covariance = np.diag(np.square([0.5, 0.5, HEATING_DOUBT, RESTING_DOUBT]))
        self.covariance[:2, :2] += 0.25  # the first reading's error is common to both

    def observe(self, excess: float, elapsed: float, duty: float) -> None:
        """Take in a reading, `elapsed` seconds after the last, with this share of that time spent working."""
        cooled, followed = -math.expm1(-elapsed / COOLING_SECONDS), -math.expm1(-elapsed / SENSOR_SECONDS)
        self.caution *= math.exp(-elapsed / CAUTION_SECONDS)
        step = np.eye(4)
        step[BODY] = 1 - cooled, 0, duty * cooled * COOLING_SECONDS, cooled
        step[SENSOR] += followed * (step[BODY] - step[SENSOR])
        state = step @ self.state
        covariance = step @ self.covariance @ step.T
        covariance[BODY, BODY] += BODY_DRIFT**2 * elapsed
        covariance[RESTING, RESTING] += RESTING_DRIFT**2 * elapsed
        gain = covariance[SENSOR] / (covariance[SENSOR, SENSOR] + NOISE**2 / min(elapsed, 30))
        self.state = state + gain * (excess - state[SENSOR])
        self.covariance = covariance - np.outer(gain, covariance[SENSOR])

    def duty(self) -> float:
        """Unbounded: over 1 when there is heat to spare, and under 0 when even rest cools too slowly."""
        body, _, heating, resting = self.state.tolist()
        warming = (AIM - self.caution - body) / APPROACH_SECONDS
        return ((body - resting) / COOLING_SECONDS + warming) / max(heating, LEAST_HEATING)
