"""As in PopTorch, an optimizer only describes the update. Its state lives on the device."""

import torch


class Optimizer(torch.optim.Optimizer):
    moments = ()

    def __init__(self, given, **defaults):
        self.variable = {name for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name.endswith("accum_type"):
                assert value in (None, torch.float16, torch.float32)
        self.given = {name: given[name] for name in self.variable - {"self", "params", "__class__"}}
        self.loss_scaling = self.given.get("loss_scaling", 1.0)
        self.saved, self.must_be_written = {"ipu_state": None, "ipu_param": None}, False
        self.read_device = lambda: None
        super().__init__(given["params"], {k: self.given.get(k, v) for k, v in defaults.items()})

    def step(self, closure=None):
        raise AssertionError("The update runs on the IPU, so step() is never called")

    def state_dict(self):
        self.read_device()
        return {**self.saved, **super().state_dict()}

    def load_state_dict(self, state):
        if not {"ipu_state", "ipu_param"} <= set(state):
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        super().load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.saved = {key: state[key] for key in ("ipu_state", "ipu_param")}
        self.must_be_written = True

    def fresh(self, moment, weight, group):
        return torch.zeros(() if moment == "Step" else weight.shape)


# fmt: off
class SGD(Optimizer):
    moments = ("Accl",)

    def __init__(self, params, lr, momentum=None, dampening=None, weight_decay=None, nesterov=None,
                 maximize=None, foreach=None, differentiable=None, loss_scaling=None,
                 velocity_scaling=None, use_combined_accum=None, accum_type=None,
                 velocity_accum_type=None, max_grad_norm=None):
        assert use_combined_accum or velocity_scaling is None, "velocity_scaling would be ignored"
        super().__init__(locals(), lr=lr, momentum=0.0, weight_decay=0.0, velocity_scaling=1.0)

    def direction(self, weight, gradient, group, velocity):
        gradient = (gradient + group["weight_decay"] * weight) * group["velocity_scaling"]
        return velocity.mul_(group["momentum"]).add_(gradient) / group["velocity_scaling"]


class Adam(Optimizer):
    moments = ("Accl1", "Accl2", "Step")

    def __init__(self, params, lr=None, betas=None, eps=None, weight_decay=None, amsgrad=None,
                 foreach=None, maximize=None, capturable=None, differentiable=None, fused=None,
                 loss_scaling=None, accum_type=None, first_order_momentum_accum_type=None,
                 second_order_momentum_accum_type=None, max_grad_norm=None):
        super().__init__(locals(), lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0)

    def direction(self, weight, gradient, group, *state):
        return _adam(gradient + group["weight_decay"] * weight, group, *state)


class AdamW(Optimizer):
    moments = Adam.moments

    def __init__(self, params, lr=None, betas=None, eps=None, weight_decay=None, amsgrad=None,
                 maximize=None, foreach=None, capturable=None, differentiable=None, fused=None,
                 loss_scaling=None, bias_correction=None, accum_type=None,
                 first_order_momentum_accum_type=None, second_order_momentum_accum_type=None,
                 max_grad_norm=None):
        super().__init__(locals(), lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)

    def direction(self, weight, gradient, group, *state):
        return _adam(gradient, group, *state) + group["weight_decay"] * weight


class LAMB(Optimizer):
    moments = Adam.moments

    def __init__(self, params, lr=None, betas=None, eps=None, weight_decay=None,
                 bias_correction=None, loss_scaling=None, max_weight_norm=None, accum_type=None,
                 first_order_momentum_accum_type=None, second_order_momentum_accum_type=None):
        super().__init__(locals(), lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01,
                         max_weight_norm=65500.0)

    def direction(self, weight, gradient, group, *state):
        change = _adam(gradient, group, *state) + group["weight_decay"] * weight
        size = min(weight.norm(), group["max_weight_norm"])
        return change * size / change.norm() if size and change.norm() else change


class RMSprop(Optimizer):
    moments = ("Accl1", "Accl2")

    def __init__(self, params, lr=None, alpha=None, eps=None, weight_decay=None, momentum=None,
                 centered=None, foreach=None, maximize=None, differentiable=None, loss_scaling=None,
                 accum_type=None, first_order_momentum_accum_type=None,
                 second_order_momentum_accum_type=None, use_tf_variant=None):
        super().__init__(locals(), lr=0.01, alpha=0.99, eps=1e-8, weight_decay=0.0, momentum=0.0)
        self.use_tf_variant = bool(use_tf_variant)

    def fresh(self, moment, weight, group):
        return torch.full(weight.shape, float(self.use_tf_variant and moment == "Accl1"))

    def direction(self, weight, gradient, group, square, velocity):
        gradient = gradient + group["weight_decay"] * weight
        square.lerp_(gradient**2, 1 - group["alpha"])
        velocity.mul_(group["momentum"])
        if not self.use_tf_variant:
            return velocity.add_(gradient / (square.sqrt() + group["eps"]))
        velocity.add_(group["lr"] * gradient / (square + group["eps"]).sqrt())
        return velocity / (group["lr"] or 1)
# fmt: on


def _adam(gradient, group, mean, square, step):
    (first, second), count = group["betas"], float(step.add_(1))
    mean.lerp_(gradient, 1 - first)
    square.lerp_(gradient**2, 1 - second)
    return mean / (1 - first**count) / ((square / (1 - second**count)).sqrt() + group["eps"])
