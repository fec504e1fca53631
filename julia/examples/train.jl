# train.jl FILE STEPS: trains a small network with Adam until step STEPS, going on from FILE if it
# is there. The trees have the shape of Flux.state(model) and of an Optimisers.jl state.
import Portackpt
using Random: Xoshiro

dense(rng, inputs, outputs) =
    (weight = randn(rng, Float32, outputs, inputs) / 2, bias = zeros(Float32, outputs), σ = ())

adam(array::Array) = (
    rule = (eta = 0.01f0, beta = (0.9f0, 0.999f0), epsilon = 1.0f-8),
    state = (zero(array), zero(array), (0.9f0, 0.999f0)),
    frozen = false,
)
adam(tree) = map(adam, tree)

function start()
    rng = Xoshiro(1)
    model = (layers = (dense(rng, 2, 16), dense(rng, 16, 1)),)
    return (; model, optimizer = adam(model), rng = (rng.s0, rng.s1, rng.s2, rng.s3), step = 0)
end

function loss_and_gradient(model, x, y)
    first, second = model.layers
    hidden = tanh.(first.weight * x .+ first.bias)
    miss = second.weight * hidden .+ second.bias .- y
    outer = 2miss / length(y)
    inner = (second.weight' * outer) .* (1 .- hidden .^ 2)
    layer(delta, input) = (weight = delta * input', bias = vec(sum(delta; dims = 2)), σ = ())
    return sum(abs2, miss) / length(y), (layers = (layer(inner, x), layer(outer, hidden)),)
end

# Changes the arrays in place, and returns the optimizer's next state.
function update!(array::Array, leaf, gradient)
    (; eta, beta, epsilon) = leaf.rule
    mean, square, decay = leaf.state
    @. mean = beta[1] * mean + (1 - beta[1]) * gradient
    @. square = beta[2] * square + (1 - beta[2]) * gradient^2
    @. array -= eta * mean / (1 - decay[1]) / (sqrt(square / (1 - decay[2])) + epsilon)
    return (; leaf..., state = (mean, square, decay .* beta))
end
update!(tree, leaves, gradients) = map(update!, tree, leaves, gradients)

function train(file, steps)
    (; model, optimizer, rng, step) = isfile(file) ? Portackpt.load(file) : start()
    random = Xoshiro(rng...)
    while step < steps
        x = randn(random, Float32, 2, 32)
        loss, gradient = loss_and_gradient(model, x, x[1:1, :] .* x[2:2, :])
        optimizer = update!(model, optimizer, gradient)
        step += 1
        step % 100 == 0 && println("step $step: loss $loss")
    end
    rng = (random.s0, random.s1, random.s2, random.s3)
    Portackpt.save(file, (; model, optimizer, rng, step))
end

train(ARGS[1], parse(Int, ARGS[2]))
