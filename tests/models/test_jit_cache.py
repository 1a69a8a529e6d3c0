"""Under ``jit``, a QNode that is changed in place is read again, and any other is not."""

import numpy as np
import pennylane as qp
import pytest
from qiskit.circuit import Parameter
from qiskit.circuit.library import RXGate
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator, noise
from qiskit_ibm_runtime.fake_provider import FakeBogotaV2

import pennylane_qntk as pq
from pennylane_qntk.engines.qiskit.conversion import Transpiler
from pennylane_qntk.engines.shifts.sampler import Experiment

W = np.array([0.9])


def assert_change_is_seen(device, change, prepare=lambda qnode: qnode):
    readings = []

    def circuit(weights):
        readings.append(weights)
        qp.RY(weights[0], 0)
        qp.CNOT([0, 1])
        return qp.expval(qp.Z(1))

    qnode = prepare(qp.QNode(circuit, device))
    jitted = pq.jacobian(qnode, jit=True, seed=0)
    before = jitted(W)
    change(qnode)
    after = jitted(W)
    readings.clear()
    np.testing.assert_array_equal(jitted(W), after)
    assert not readings and abs(after - before).max() > 1e-3
    np.testing.assert_allclose(after, pq.jacobian(qnode, seed=0)(W), rtol=0, atol=1e-12)


def add_error(model):
    model.add_quantum_error(noise.depolarizing_error(0.5, 2), "cx", [0, 1], warnings=False)


def weak_noise():
    model = noise.NoiseModel()
    model.add_quantum_error(noise.depolarizing_error(0.1, 2), "cx", [0, 1])
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda qnode: add_error(qnode.device.noise_model),
        lambda qnode: qnode.device.noise_model.reset(),
        lambda qnode: setattr(qnode.device, "noise_model", weak_noise()),
    ],
)
def test_the_noise_of_a_noisy_device(change):
    assert_change_is_seen(pq.noisy_device(FakeBogotaV2(), 2, initial_layout=[0, 1]), change)


@pytest.mark.parametrize(
    "change",
    [
        lambda qnode: add_error(qnode.device.backend.options.noise_model),
        lambda qnode: qnode.device.backend.set_options(noise_model=None),
    ],
)
def test_the_noise_of_aer(change):
    backend = AerSimulator(noise_model=weak_noise())
    assert_change_is_seen(qp.device("qiskit.aer", 2, backend=backend), change)


@pytest.mark.parametrize(
    "change",
    [
        lambda qnode: qnode._set_shots(10),
        lambda qnode: setattr(qnode, "device", pq.noisy_device(FakeBogotaV2(), 2)),
        lambda qnode: qnode.compile_pipeline.add_transform(qp.noise.insert, qp.RX, 0.4),
    ],
)
def test_shots_device_and_transforms(change):
    assert_change_is_seen(qp.device("default.qubit"), change)


def test_the_noise_model_of_a_transform():
    model = qp.NoiseModel({qp.noise.op_eq(qp.RY): qp.noise.partial_wires(qp.BitFlip, 0.1)})
    assert_change_is_seen(
        qp.device("default.mixed", wires=2),
        lambda _: model.model_map.update({qp.noise.op_eq(qp.CNOT): lambda op, **_: qp.BitFlip(0.2, 1)}),
        lambda qnode: qp.add_noise(qnode, model),
    )


def test_transpiled_circuits_are_kept_apart_by_the_last_digit_of_an_angle():
    target = Target.from_configuration(["rx", "measure"], 1)

    def angle(scale):
        experiment = Experiment(lambda p: [qp.RX(scale * p[0] + scale, 0)], 1, [0], None, [])
        circuit = Transpiler(target, [0], {}).experiment(experiment).circuit
        return circuit.assign_parameters([1.0]).data[0].params[0]

    for scale in 0.3, np.nextafter(0.3, 1), 1e-9, 2e-9:
        assert angle(scale) == 2 * scale


def test_targets_that_differ_in_a_fixed_angle_do_not_share_circuits():
    def transpiled(angle):
        target = Target.from_configuration(["rz", "sx", "measure"], 1)
        target.add_instruction(RXGate(angle))
        return Transpiler(target, [0], {}).experiment(Experiment(lambda _: [qp.SX(0)], 0, [0], None, []))

    assert transpiled(np.pi) is transpiled(np.pi) is not transpiled(Parameter("angle"))
