"""Lists things that training loops do to gradients, parameters and modules, to be drawn at random.

Each action is applied twice: to a rank's replica, and to a model that trains in one process on the
batches of all ranks.
"""

import contextlib
import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """Has a tied weight, an unused one, and a branch that only rank 0 takes now and then."""

    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2)
        self.up, self.down = nn.Linear(12, width), nn.Linear(width, 12)
        self.first, self.tied, self.rare, self.unused = (nn.Linear(12, 12) for _ in range(4))
        self.tied.weight = self.first.weight
        self.double()

    def forward(self, x, rare=False, fail=False, recompute=False):
        x = self.first(self.conv(x).flatten(1)).tanh()
        x = checkpoint(self.up, x, use_reentrant=False) if recompute else self.up(x)
        if fail:
            x.register_hook(_out_of_memory)
        x = self.tied(self.down(x.tanh()))
        return (self.rare(x) if rare else x).square().mean()


def _out_of_memory(_):
    raise torch.OutOfMemoryError("simulated")


class Loop:
    """Holds a model and its optimizer. `ranks` are those whose batches it trains on."""

    def __init__(self, net, optimizer, ranks):
        self.net, self.optimizer, self.ranks = net, optimizer, ranks
        self.device = net.conv.weight.device
        self.wrapped = hasattr(optimizer, "no_sync")

    def loss(self, seed, **options):
        losses = []
        for rank in self.ranks:
            generator = torch.Generator().manual_seed(100 * seed + rank)
            inputs = torch.randn(4, 2, 3, 3, dtype=torch.float64, generator=generator)
            inputs = inputs.to(self.device)
            losses.append(self.net(inputs, rare=rank == 0 and seed % 3 == 0, **options))
        return sum(losses) / len(losses)

    def no_sync(self):
        return self.optimizer.no_sync() if self.wrapped else contextlib.nullcontext()

    def with_gradients(self):
        return [each for each in self.net.parameters() if each.grad is not None]

    def pick(self, seed):
        parameters = [*self.net.parameters()]
        return parameters[seed % len(parameters)]


# AVERAGING actions leave the gradients averaged, and LOCAL ones leave them unaveraged. ANY_TIME
# ones may follow either. ON_VALUES ones use the values of .grad, and ON_THE_MEAN ones do so only
# after averaging. ON_ONE_RANK ones are mistakes, which every rank must report.
AVERAGING, LOCAL, ANY_TIME, ON_VALUES, ON_THE_MEAN, ON_ONE_RANK = ([] for _ in range(6))


def action_in(actions):
    def add(action):
        actions.append(action)
        return action

    return add


@action_in(AVERAGING)
def backward(loop, seed):
    loop.loss(seed).backward()


@action_in(AVERAGING)
def backward_with_recomputation(loop, seed):
    loop.loss(seed, recompute=True).backward()


@action_in(AVERAGING)
def backward_twice_through_one_graph(loop, seed):
    (loss := loop.loss(seed)).backward(retain_graph=True)
    (0.5 * loss).backward()


@action_in(AVERAGING)
def backward_into_some_parameters(loop, seed):
    loop.loss(seed).backward(inputs=[loop.net.down.weight])


@action_in(AVERAGING)
def backward_with_a_hook_that_scales(loop, seed):
    def halve(parameter):
        parameter.grad.mul_(0.5)

    loop.net.down.weight.grad = None
    with loop.net.down.weight.register_post_accumulate_grad_hook(halve):
        loop.loss(seed).backward()


@action_in(AVERAGING)
def backward_that_fails_and_is_tried_again(loop, seed):
    with contextlib.suppress(torch.OutOfMemoryError):
        loop.loss(seed, fail=True).backward()
    # On a GPU only the optimizer's zero_grad() is sure to end the failed round.
    by_module = seed % 2 and loop.device.type == "cpu"
    (loop.net if by_module else loop.optimizer).zero_grad(set_to_none=True)
    loop.loss(seed).backward()


@action_in(AVERAGING)
def clip_with_the_optimizer(loop, seed):
    if loop.wrapped:
        loop.optimizer.clip_grad_norm_(0.05)
    else:
        nn.utils.clip_grad_norm_(loop.net.parameters(), 0.05)


@action_in(LOCAL)
def backward_without_sync(loop, seed):
    with loop.no_sync():
        loop.loss(seed).backward()


@action_in(LOCAL)
def gradients_set_by_hand(loop, seed):
    loop.optimizer.zero_grad()
    parameters = [loop.net.down.weight, loop.net.tied.weight]
    gradients = torch.autograd.grad(loop.loss(seed), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


@action_in(ANY_TIME)
def zero_with_the_optimizer(loop, seed):
    loop.optimizer.zero_grad(set_to_none=bool(seed % 2))


@action_in(ANY_TIME)
def zero_with_the_module(loop, seed):
    loop.net.zero_grad(set_to_none=bool(seed % 2))


@action_in(ANY_TIME)
def drop_one_gradient(loop, seed):
    loop.pick(seed).grad = None


@action_in(ANY_TIME)
def gradient_that_is_not_accumulated(loop, seed):
    torch.autograd.grad(loop.loss(seed), [loop.net.down.weight])


@action_in(ANY_TIME)
def edit_a_weight_in_place(loop, seed):
    with torch.no_grad():
        loop.pick(seed).mul_(0.9)


@action_in(ANY_TIME)
def edit_a_weight_through_data(loop, seed):
    loop.pick(seed).data.add_(0.01)


@action_in(ANY_TIME)
def assign_a_weights_data(loop, seed):
    parameter = loop.pick(seed)
    parameter.data = parameter.data.clamp(-0.2, 0.2)


@action_in(ANY_TIME)
def swap_two_weights(loop, seed):
    a, b = loop.net.first.weight, loop.net.rare.weight
    a.data, b.data = b.data, a.data


@action_in(ANY_TIME)
def put_all_weights_in_one_vector(loop, seed):
    parameters = [each for each in loop.net.parameters() if each.is_contiguous()]
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)


@action_in(ANY_TIME)
def reload_the_weights(loop, seed):
    loop.net.load_state_dict({key: 0.9 * each for key, each in loop.net.state_dict().items()})


@action_in(ANY_TIME)
def reload_the_optimizer(loop, seed):
    if loop.wrapped:
        loop.optimizer.consolidate_state_dict()
    loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))


@action_in(ANY_TIME)
def change_the_memory_format(loop, seed):
    if loop.wrapped:  # it must make no difference, and fused optimizers alone would get it wrong
        loop.net.to(memory_format=torch.channels_last if seed % 3 else torch.contiguous_format)


@action_in(ANY_TIME)
def move_the_module_to_where_it_is(loop, seed):
    loop.net.to(loop.device).double()


@action_in(ANY_TIME)
def convert_the_module_and_back(loop, seed):
    loop.optimizer.zero_grad()  # or their rounding would differ
    loop.net.float().double()


@action_in(ANY_TIME)
def freeze_or_unfreeze_a_layer(loop, seed):
    loop.net.up.requires_grad_(not loop.net.up.weight.requires_grad)


@action_in(ANY_TIME)
def change_the_learning_rate(loop, seed):
    loop.optimizer.param_groups[0]["lr"] *= 0.9


@action_in(ANY_TIME)
def evaluate_other_weights_on_rank_0(loop, seed):
    if loop.ranks == [0]:
        weights = copy.deepcopy(loop.net.state_dict())
        loop.net.load_state_dict({key: each + 1 for key, each in weights.items()})
        with torch.no_grad():
            copy.deepcopy(loop.net).eval()(loop.net.conv.weight.new_ones(1, 2, 3, 3))
        loop.net.load_state_dict(weights)


@action_in(ANY_TIME)
def perturb_and_restore_the_weights(loop, seed):
    """Does what sharpness-aware training does. The rounding differs from rank to rank."""
    if loop.wrapped:
        with torch.no_grad():
            loop.net.down.weight.add_(0.01 * loop.ranks[0]).sub_(0.01 * loop.ranks[0])


# These read or write the values of .grad, which the strategy ps refuses once it has sent them.


@action_in(ON_VALUES)
def scale_gradients_in_place(loop, seed):
    for parameter in loop.with_gradients():
        (parameter.grad if seed % 2 else parameter.grad.data).mul_(0.5)


@action_in(ON_VALUES)
def replace_gradients(loop, seed):
    for parameter in loop.with_gradients():
        parameter.grad = 0.5 * parameter.grad


@action_in(ON_VALUES)
def assign_gradients_data(loop, seed):
    for parameter in loop.with_gradients():
        parameter.grad.data = 0.5 * parameter.grad.data


@action_in(ON_THE_MEAN)
def clamp_gradients_through_data(loop, seed):
    for parameter in loop.with_gradients():
        parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)


@action_in(ON_THE_MEAN)
def clip_with_torch(loop, seed):
    nn.utils.clip_grad_norm_(loop.net.parameters(), 0.05)


@action_in(ON_THE_MEAN)
def keep_gradients_and_add_them_to_the_next(loop, seed):
    kept = {each: each.grad if seed % 2 else each.grad.detach() for each in loop.with_gradients()}
    loop.optimizer.zero_grad()
    loop.loss(seed).backward()
    for parameter, gradient in kept.items():
        if parameter.grad is not None:
            parameter.grad += 0.5 * gradient


@action_in(ON_THE_MEAN)
def exchange_two_gradients(loop, seed):
    a, b = loop.net.first.weight, loop.net.rare.weight
    a.grad, b.grad = b.grad, a.grad


@action_in(ON_THE_MEAN)
def accumulate_into_a_user_buffer(loop, seed):
    loop.optimizer.zero_grad()
    weight = loop.net.down.weight
    buffer = weight.new_zeros(weight.numel() + 1)
    weight.grad = buffer[1:].view_as(weight)
    loop.loss(seed).backward()
    buffer.clamp_(-0.001, 0.001)
    loop.buffer = buffer


# These are done on rank 0 alone, just before a step. Each returns what the error must name.


@action_in(ON_ONE_RANK)
def scale_a_weight(loop, seed):
    (loop.net.down.weight.data if seed % 2 else loop.net.down.weight.detach()).mul_(1.01)
    return "weights of down.weight"


@action_in(ON_ONE_RANK)
def change_one_element_of_a_weight(loop, seed):
    with torch.no_grad():
        loop.net.down.weight[3, 1] += 0.01
    return "weights of down.weight"


@action_in(ON_ONE_RANK)
def clear_a_gradient(loop, seed):
    loop.net.down.weight.grad = None
    return "no gradient for down.weight"


@action_in(ON_ONE_RANK)
def zero_the_gradients(loop, seed):
    loop.net.zero_grad(set_to_none=False)
    return r"gradient of conv\.weight|of 0 backward passes for conv\.weight"


@action_in(ON_ONE_RANK)
def put_in_another_gradient(loop, seed):
    loop.net.down.weight.grad = torch.ones_like(loop.net.down.weight)
    return r"(gradient|\.grad) of down\.weight"


@action_in(ON_ONE_RANK)
def lower_the_learning_rate(loop, seed):
    loop.optimizer.param_groups[0]["lr"] *= 0.5
    return "lr="


@action_in(ON_ONE_RANK)
def convert_the_module(loop, seed):
    loop.net.float()
    return r"conv\.weight .* x torch\.float32"


@action_in(ON_ONE_RANK)
def add_a_buffer(loop, seed):
    loop.net.register_buffer("extra", torch.ones(3))
    return "buffer extra"


@action_in(ON_ONE_RANK)
def add_a_layer(loop, seed):
    loop.net.head = nn.Linear(2, 2)
    loop.net.head(torch.ones(2)).sum().backward()
    return r"new parameter head\.weight"


@action_in(ON_ONE_RANK)
def drop_a_parameter_from_the_optimizer(loop, seed):
    loop.optimizer.param_groups[0]["params"].pop()
    return "on rank 0, .* cannot change"


@action_in(ON_ONE_RANK)
def accumulate_once_more(loop, seed):
    backward_without_sync(loop, seed)
    return "different steps"
