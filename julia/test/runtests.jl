using Portackpt: Portackpt, load, load!, load_box, save
using Test

same(a, b) = typeof(a) == typeof(b) && isequal(a, b)
same(a::Vector{Any}, b::Vector{Any}) = length(a) == length(b) && all(same.(a, b))

function failure(call)
    try
        call()
    catch error
        error isa Portackpt.Error && return "$(error.code): $(error.message)"
        rethrow()
    end
    return "no failure"
end

const FILE = joinpath(mktempdir(), "прогон 1.h5")
const VECTORS = joinpath(@__DIR__, "../../spec/vectors")
round_trip(tree) = (save(FILE, tree); load(FILE))

@testset "Portackpt" begin
    @testset "values keep their types, at the root and below it" begin
        for value in Any[
            nothing, true, -3, big(2)^80, -big(2)^80, -0.0, NaN, 1.0 + 2im, 0.5f0, Int32(7), 0x07,
            "", "größe", "a\0b", "x"^5000, :relu, b"\0x", (), (;), (1, "a"), (z = 1, a = (b = 2,)),
            Any[1, "a"], Any[1:20...], Tuple(1.0:20.0), Dict("a" => 1, "b/c" => 2), Dict(:a => 1),
            Dict(1 => "a", -2 => "b"), Dict(key => 0 for key in ["", ".", "@1", "5%", "\udc80\n"]),
            Dict(nothing => 1, true => 2), fill(1.5), zeros(Float32, 0, 2), rand(Float32, 300, 400),
        ]
            @test same(round_trip(value), value)
            @test same(round_trip((; value)).value, value)
        end
        for element in values(Portackpt.ELEMENTS)
            array = rand(element, 2, 3, 4)
            @test same(round_trip(array), array)
        end
    end

    @testset "any array of numbers comes back as an Array" begin
        matrix = [1 2; 3 4]
        for array in Any[matrix', view(matrix, 2, :), 1:3, matrix .> 2]
            @test same(round_trip(array), Array(array))
        end
    end

    @testset "a dtype that Julia lacks keeps its bits" begin
        for (dtype, element) in (("bits8", UInt8), ("bfloat16", UInt16), ("bcomplex32", UInt32))
            bits = rand(element, 2, 3)
            back = round_trip(Portackpt.Dataset(bits, dtype, Portackpt.Attributes()))
            @test back.dtype == dtype && same(back.data, bits)
        end
    end

    @testset "a compressed array is smaller and comes back" begin
        weight = randn(Float32, 300, 400)
        save(FILE, (; weight); compress = true)
        @test filesize(FILE) < 0.9 * sizeof(weight)
        @test same(load(FILE).weight, weight)
        @test load!(zero(weight), FILE, "weight") == weight
    end

    @testset "a tied array is stored once and comes back tied" begin
        weight = rand(Float32, 100, 100)
        back = round_trip((a = weight, b = (weight,), copy = copy(weight)))
        @test back.a === back.b[1] && back.a !== back.copy
        @test filesize(FILE) < 3 * sizeof(weight)
    end

    @testset "parts can be read alone, and in place" begin
        save(FILE, (layers = ((weight = [1.0 2.0],),), step = 3); metadata = (run = "a",))
        @test load(FILE, "step") == 3 && load(FILE, ".metadata") == (run = "a",)
        @test load!(zeros(1, 2), FILE, "layers/0/weight") == [1.0 2.0]
    end

    @testset "an exact tree can be edited" begin
        save(FILE, (weight = [1.0, 2.0], gone = 0))
        tree = delete!(load(FILE; exact = true), :gone)
        @test Portackpt.attribute(tree.weight, "device") == "cpu"
        tree.weight .*= 2
        tree.step = 1
        @test round_trip(tree) == (weight = [2.0, 4.0], step = 1)
    end

    @testset "new metadata replaces that of an exact tree" begin
        save(FILE, (step = 1,); metadata = (run = "a",))
        save(FILE, load(FILE; exact = true); metadata = (run = "b",))
        @test load(FILE, ".metadata") == (run = "b",) && load(FILE) == (step = 1,)
    end

    @testset "a very wide dict is a Group" begin
        save(FILE, (;))
        wide = load(FILE; exact = true)
        foreach(i -> wide["k$i"] = i, 1:5000)
        back = round_trip(wide)
        @test back isa Portackpt.Group && back.k77 == 77 && collect(back) == collect(wide)
    end

    @testset "a failed save names the path and keeps the old file" begin
        save(FILE, (step = 1,))
        loop = Any[]
        push!(loop, loop)
        @test contains(failure(() -> save(FILE, (a = (f = sin,),))), "unsupported: $FILE: a/f is a")
        @test contains(failure(() -> save(FILE, Dict(0.5 => 1))), "the root is keyed by a Float64")
        @test contains(failure(() -> save(FILE, (; loop))), "loop/0: the link would close a cycle")
        @test load(FILE) == (step = 1,) && readdir(dirname(FILE)) == [basename(FILE)]
    end

    @testset "an incremental file finds its base beside it, or where the caller says" begin
        file = joinpath(VECTORS, "incremental/valid.h5")
        tree = load(file)
        @test tree.w == 0:19 && tree.tied === tree.w && tree.equal !== tree.w && tree.own == [7]
        alone = cp(file, joinpath(mktempdir(), "alone.h5"))
        @test contains(failure(() -> load(alone)), r"^corrupt: .*base.h5 is missing")
        @test load(alone; base = dirname(file)) == tree
        @test load_box(alone, "w", 3:5; base = joinpath(dirname(file), "base.h5")) == 2:4
    end

    @testset "a sharded directory loads whole, or a box of it" begin
        directory = joinpath(VECTORS, "directories/valid")
        whole = reshape(0:41, 7, 6)
        @test load(directory).model.pinwheel == whole && load(directory, "step") == 3
        @test load!(zeros(Float32, 7, 6), directory, "model/pinwheel") == whole
        for ranges in [(2:6, 2:5), (1:7, 3:3), (9:8, 1:6)]
            @test load_box(directory, "model/pinwheel", ranges...) == whole[ranges...]
        end
        @test load_box(directory, "scalar") == fill(0)
        for (path, ranges...) in [("model/rows", 1:4, 1:4), ("model/rows", 1:1), ("model",)]
            @test startswith(failure(() -> load_box(directory, path, ranges...)), "mismatch")
        end
    end

    @testset "what ranks saved together is one tree, and each rank's own is at a path" begin
        directory = joinpath(VECTORS, "directories/ranks")
        tree = load(directory)
        @test tree == load(joinpath(VECTORS, "valid/ranks.h5"))
        @test keys(tree.model) == (:bottom, :rows, :tied, :top)
        @test tree.model.rows == reshape(0:11, 3, 4) && tree.model.tied === tree.model.rows
        @test tree.optimizer.state.model.bottom.momentum_buffer == tree.array == tree.own == 0:19
        @test load_box(directory, "model/tied", 2:3, 2:3) == [4 7; 5 8]
        @test Portackpt.attribute(load(directory, "model/rows"; exact = true), "parameter") == 1
        own = load(directory, ".ranks/.1")
        @test own.own == 100:119 && own.position == 11 && keys(own.model) == (:rows, :tied, :top)
    end

    @testset "the united tree is read without the data that only other ranks had" begin
        file = cp(joinpath(VECTORS, "valid/ranks.h5"), joinpath(mktempdir(), "ranks.h5"))
        bytes = read(file)
        bytes[first(findfirst(collect(reinterpret(UInt8, Float32[100, 101])), bytes))] ⊻= 1
        write(file, bytes)
        @test load(file).own == 0:19
        @test startswith(failure(() -> load(file; exact = true)), "corrupt")
    end

    @testset "a wrong type, a missing path and a damaged file are named" begin
        save(FILE, (w = ones(Float32, 2, 3), step = 1))
        @test failure(() -> load!(zeros(2, 3), FILE, "w")) ==
              "mismatch: $FILE: w is float32 of size (2, 3), not Float64 of size (2, 3); " *
              "pass an array that fits"
        @test startswith(failure(() -> load!(zeros(Float32, 3, 2), FILE, "w")), "mismatch")
        @test contains(failure(() -> load(FILE, "v")), "there is no v; the root holds w, step")
        @test startswith(failure(() -> load(FILE * "x")), "system: $(FILE)x")
        @test Portackpt.verify(FILE) === nothing
        bytes = read(FILE)
        bytes[65] ⊻= 1
        write(FILE, bytes)
        @test startswith(failure(() -> load(FILE)), "corrupt: $FILE: the data of w fails")
        @test startswith(failure(() -> Portackpt.verify(FILE)), "corrupt")
        kept = zeros(Float32, 2, 3)
        @test startswith(failure(() -> load!(kept, FILE, "w")), "corrupt") && iszero(kept)
        @test load(FILE, "step") == 1 && load(FILE; verify = false).w[2] == 1
        write(FILE, bytes[1:200])
        @test startswith(failure(() -> load(FILE)), "corrupt: $FILE: the file is cut short")
    end
end
