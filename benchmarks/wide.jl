# The Julia rows of wide.py. A job is two lines: its name, and the path of a checkpoint without ".h5".

import Portackpt
using Serialization

const HELD = Dict{String,Dict{String,Any}}()

function save_plain(file, tree)
    open(file, "w") do stream
        serialize(stream, tree)
        flush(stream)
        systemerror("fsync", ccall(:fsync, Cint, (RawFD,), fd(stream)) != 0)
    end
end

items(tree::NamedTuple) = pairs(tree)
items(tree) = tree

function prepare(stem)
    get!(HELD, stem) do
        tree = Dict{String,Any}(string(k) => v for (k, v) in items(Portackpt.load("$stem.h5")))
        Portackpt.save("$stem.julia.h5", tree)
        save_plain("$stem.jls", tree)
        tree
    end
end

out(stem) = joinpath(dirname(stem), "out", "saved")

const JOBS = Dict(
    "prepare" => prepare,
    "save" => stem -> Portackpt.save(out(stem), HELD[stem]),
    "plain save" => stem -> save_plain(out(stem), HELD[stem]),
    "load" => stem -> Portackpt.load("$stem.julia.h5"),
    "plain load" => stem -> deserialize("$stem.jls"),
    "open" => stem -> Portackpt.load("$stem.julia.h5", "1.1.weight"),
    "plain open" => stem -> deserialize("$stem.jls")["1.1.weight"],
)

while !eof(stdin)
    job = JOBS[readline()]
    job(readline())
    println()
    flush(stdout)
end
