"""What a Jacobian or kernel will cost, planned without running a circuit."""

from typing import Any, Unpack

from pennylane_qntk.engines.options import Keywords
from pennylane_qntk.engines.task import Cost
from pennylane_qntk.models.model import Model
from pennylane_qntk.models.transforming import Subject, WithSecondBatch, transform, verb
from pennylane_qntk.results.plan import Plan


@verb
def plan(model: Subject | None = None, /, **options: Unpack[Keywords]) -> WithSecondBatch[Plan]:
    """Transform a QNode into the `Plan` for its `jacobian` or `qntk`. No circuit is run.

    Args:
        model: A QNode written for one sample, or a torch module. Leave it out to get a decorator.
        **options: See `Options`.

    >>> @qp.qnode(qp.device("default.qubit"), shots=1000)
    ... def circuit(x, weights):
    ...     qp.RY(x + weights[0], 0)
    ...     return qp.expval(qp.Z(0))
    >>> planned = pq.plan(circuit)(np.zeros(20), np.zeros(1))
    >>> planned.engine, planned.circuits, planned.shots
    ('device', 60, 60000)
    """
    return transform(model, plan_jacobian, options)


def plan_jacobian(model: Model, *, x2: Any = None) -> Plan:
    """Return the plan for the Jacobian on the model's data, and on `x2`."""
    batches = [model.data] if x2 is None else [model.data, model.read_batch(x2, "x2")]
    shape = sum(model.layout(data).rows for data in batches), len(model.weights)
    workloads = [workload for data in batches for workload in model.workloads(data, "jacobian")]
    cost, memory = sum(map(model.cost, batches), Cost()), 8 * shape[0] * (1 + shape[1])
    return Plan.of(workloads, cost, shape, memory, model.fallbacks, _one_shot_error=model.error_of_one_shot)
