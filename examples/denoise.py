"""Train a noise suppressor for live speech, and write it as int8 C.

    python examples/denoise.py FOLDER [--steps N] [--snr DB] [--out denoised]

FOLDER holds WAV files of clean speech. Debian's asterisk-core-sounds-en-wav puts some in
/usr/share/asterisk/sounds. A tenth of the files are held out, to measure the result.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile
from matplotlib.figure import Figure
from scipy import signal

from odin import backend as K, deploy, nnet as N, training as T

UNITS, BATCH_SIZE = 96, 16
FRAME_SECONDS, CLIP_SECONDS, MOST_SECONDS = 0.032, 2, 3600
SILENCE = 1e-3  # of full scale
LOUDNESS = 0.05  # the root mean square of speech at a usual level
NOISES = "white", "pink", "street", "babble"


class GainCell(N.Cell):
    """From the log power of each bin to its gain, between 0 and 1.

    The state is a gated memory, and each bin's noise floor, which falls fast and rises slowly.
    """

    def build(self, shape):
        bins, units, glorot = shape[-1], self.units, N.init.glorot_uniform
        self.listen = self.parameter("listen", (2 * bins, units), glorot, N.roles.WEIGHT)
        self.mix = self.parameter("mix", (2 * units, 2 * units), glorot, N.roles.WEIGHT)
        self.decide = self.parameter("decide", (units, bins), glorot, N.roles.WEIGHT)
        self.mix_bias = self.parameter("mix_bias", (2 * units,), 0.0, N.roles.BIAS)
        self.bias = self.parameter("bias", (bins,), -1.0, N.roles.BIAS)
        self.trust = self.parameter("trust", (bins,), 2.0, N.roles.WEIGHT)

    def initial_state(self, batch):
        return K.zeros((batch, self.units)), K.zeros((batch, self.output_size))

    def call(self, level, state):
        memory, floor = state
        above = level - floor
        floor = floor + K.where(above < 0, 0.2, 0.03) * above
        heard = K.relu(K.concatenate([level, above], -1) @ self.listen)
        gate, new = K.split(K.concatenate([heard, memory], -1) @ self.mix + self.mix_bias, 2, -1)
        memory = memory + K.sigmoid(gate) * (K.tanh(new) - memory)
        gain = K.sigmoid(memory @ self.decide + self.trust * above + self.bias)
        return gain, (memory, floor)


class Suppressor(N.Layer):
    """From noisy `(batch, samples)` to clean ones, `size // 2` samples late."""

    def __init__(self, size=512, units=UNITS):
        super().__init__()
        self.hop = size // 2
        self.stft = N.STFT(size, self.hop, "cosine")
        self.inverse = N.InverseSTFT(size, self.hop, "cosine")
        cell = GainCell(units)
        cell.output_size = size // 2 + 1
        self.gains = N.RNN(cell)

    def call(self, x):
        spectrum = self.stft(x)
        power = K.square(spectrum[..., 0]) + K.square(spectrum[..., 1])
        gains = self.gains(K.log(power + 1e-6) / 4)
        return self.inverse(spectrum * gains[..., None])


def read_speech(folder, skipped):
    """The files that are not silent, in one channel and at one rate; and that rate.

    It leaves out those in the folder `skipped`, where an earlier run has put noisy ones. Of a long
    file it takes the start, so that no file is more than a tenth of `MOST_SECONDS`.
    """
    paths = sorted(path for path in folder.rglob("[!.]*.[wW][aA][vV]") if not path.is_dir())
    paths = [path for path in paths if path.parent.resolve() != skipped.resolve()]
    np.random.default_rng(0).shuffle(paths)
    found, silent, seconds = [], [], 0
    for path in paths:
        try:
            with path.open("rb") as file, soundfile.SoundFile(file) as sound:
                rate = sound.samplerate
                samples = sound.read(rate * MOST_SECONDS // 10, "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"cannot read {path}: {error.error_string}") from None
        if not np.isfinite(samples).all():
            raise ValueError(f"{path} holds NaN or infinity")
        samples = samples.mean(1)
        if samples.size and samples.std() > SILENCE:
            found.append(((samples - samples.mean()) * (LOUDNESS / samples.std()), rate))
            seconds += len(samples) / rate
        else:
            silent.append(path)
        if seconds > MOST_SECONDS:
            print(f"using the first {len(found)} of {len(paths)} files, in a random order")
            break
    if len(found) < 2:
        raise ValueError(
            f"{folder} has {len(paths)} WAV files, of which {len(found)} are not empty or silent. "
            "It needs at least two, so that one can be held out."
        )
    if silent:
        print(f"empty or silent files are left out: {len(silent)}, such as {silent[0]}")
    common = 16000 if np.median([rate for _, rate in found]) >= 16000 else 8000
    return [signal.resample_poly(samples, common, rate) for samples, rate in found], common


def clips_of(files, rate, purpose):
    """The files end to end, cut into clips, without those that are a pause."""
    speech, length = np.concatenate(files), round(CLIP_SECONDS * rate)
    clips = speech[: len(speech) // length * length].reshape(-1, length)
    clips = clips[clips.std(1) > LOUDNESS / 10]
    if not len(clips):
        raise ValueError(f"the files {purpose} hold under {CLIP_SECONDS} s of speech. Give more.")
    return clips


def noise(kind, talkers, rng):
    """A clip of noise with a power of 1. Babble is eight of the clips `talkers` at once."""
    length = talkers.shape[1]
    if kind == "babble":
        chosen = talkers[rng.integers(len(talkers), size=8)]
        made = sum(np.roll(clip, rng.integers(length)) for clip in chosen)
        return made / made.std()
    # Below a hundredth of the band it is flat, so that a rumble takes no power from the rest.
    frequency = np.maximum(np.linspace(0, 1, length // 2 + 1), 0.01)
    shape, swell = frequency ** (0 if kind == "white" else -0.5), 1
    if kind == "street":  # it has resonances, and comes and goes
        shape = shape * wavering(len(shape), 12, rng)
        swell = wavering(length, 8, rng)
    made = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * shape, length) * swell
    return made / made.std()


def wavering(length, turns, rng):
    """A factor that wanders by about 5 dB."""
    return np.exp(
        np.interp(np.linspace(0, turns - 1, length), range(turns), rng.normal(0, 0.6, turns))
    )


def mixed(clean, noises, snr):
    """Each clip with its noise, `snr` dB below it."""
    return (clean + noises * clean.std(1, keepdims=True) * 10 ** (-snr / 20)).astype("float32")


def batches(clips, steps, delay, rng):
    """Noisy clips, at many levels and ratios, with the clean ones `delay` samples late."""
    noises = np.array([noise(kind, clips, rng) for kind in NOISES * 200], "float32")
    for _ in range(steps):
        gain = 10 ** (rng.uniform(-15, 15, (BATCH_SIZE, 1)) / 20)
        clean = (clips[rng.integers(len(clips), size=BATCH_SIZE)] * gain).astype("float32")
        added = noises[rng.integers(len(noises), size=BATCH_SIZE)]
        added = np.roll(added, rng.integers(clips.shape[1]), 1)
        noisy = mixed(clean, added, rng.uniform(-5, 15, (BATCH_SIZE, 1)))
        yield noisy, np.pad(clean[:, :-delay], [(0, 0), (delay, 0)])


def error_in_db(output, target):
    """The ratio of the error's power to the target's."""
    error, power = (K.mean(K.square(x), 1) + 1e-9 for x in (output - target, target))
    return K.mean(K.log(error / power)) * (10 / np.log(10))


def si_sdr(estimate, clean):
    """The mean scale-invariant signal-to-distortion ratio of the clips, in dB."""
    scale = (estimate * clean).sum(1, keepdims=True) / (clean**2).sum(1, keepdims=True)
    wanted = scale * clean
    return np.mean(10 * np.log10((wanted**2).sum(1) / ((estimate - wanted) ** 2).sum(1)))


def streamed(model, noisy, hop):
    """What a stream of `model` gives for each clip, frame by frame, without its delay."""
    stream, longer = model.stream(), np.pad(noisy, [(0, 0), (0, hop)])
    frames = np.split(longer, longer.shape[1] // hop, 1)
    return np.concatenate([stream(x=frame)["y"] for frame in frames], 1)[:, hop:]


def plot(path, sounds, rate):
    """The spectrograms of `sounds`, on one scale."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    panels = figure.subplots(len(sounds), sharex=True, sharey=True)
    size = int(rate * FRAME_SECONDS)
    for axes, (name, sound) in zip(panels, sounds.items(), strict=True):
        spectrum = N.STFT(size, size // 4)(K.constant(sound[None])).eval()[0]
        decibels = 10 * np.log10((spectrum**2).sum(-1).T + 1e-9)
        extent = 0, len(sound) / rate, 0, rate / 2000
        options = {"origin": "lower", "aspect": "auto", "vmin": -50, "vmax": 10, "cmap": "magma"}
        image = axes.imshow(decibels, extent=extent, **options)
        axes.set(title=name, ylabel="kHz")
    axes.set_xlabel(f"seconds. The noise changes every {CLIP_SECONDS}: {', '.join(NOISES)}")
    figure.colorbar(image, ax=panels, label="dB")
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="searched for WAV files of clean speech")
    parser.add_argument("--steps", type=int, default=2000, help="of training (default: 2000)")
    parser.add_argument("--snr", type=float, default=0, help="of the test, in dB (default: 0)")
    parser.add_argument("--out", type=Path, default="denoised", help="(default: denoised)")
    options = parser.parse_args(arguments)
    if options.steps < 1 or not -100 <= options.snr <= 100:
        parser.error("--steps must be 1 or more, and --snr from -100 to 100")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if options.out.resolve() == options.folder.resolve():
        parser.error("--out must be another folder than that of the speech")
    try:
        files, rate = read_speech(options.folder, options.out)
        split = -(-len(files) // 10)
        clips = clips_of(files[split:], rate, "for training")
        held_out = clips_of(files[:split], rate, "that are held out")
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"{len(files)} files at {rate} Hz: {len(clips)} clips, and {len(held_out)} held out")

    K.set_seed(0)
    rng, layer = np.random.default_rng(0), Suppressor(int(rate * FRAME_SECONDS))
    optimizer = T.Adam(T.schedules.cosine(5e-3, options.steps), clip_norm=5)
    T.Trainer(layer, error_in_db, optimizer).fit(batches(clips, options.steps, layer.hop, rng))

    deploy.export_layer(options.out / "denoise.odin", layer, (None, None))
    model = deploy.Model(options.out / "denoise.odin").quantize()
    model.save(options.out / "denoise.odin")
    model.to_c(options.out / "denoise.c", {"x": (1, layer.hop)})

    print(
        f"SI-SDR of the held-out clips in dB, by the int8 model, at an SNR of {options.snr:g} dB:"
    )
    sounds, gains = {"clean": [], "noisy": [], "denoised": []}, []
    for i, kind in enumerate(NOISES):
        noises = np.array([noise(kind, held_out, rng) for _ in held_out])
        noisy = mixed(held_out, noises, options.snr)
        denoised = streamed(model, noisy, layer.hop)
        before, after = si_sdr(noisy, held_out), si_sdr(denoised, held_out)
        print(f"  {kind:8}{before:6.1f} ->{after:5.1f}")
        gains.append(after - before)
        for parts, sound in zip(sounds.values(), (held_out, noisy, denoised), strict=True):
            parts.append(sound[i % len(sound)])
    print(f"mean gain: {np.mean(gains):.1f} dB")

    sounds = {name: np.concatenate(parts) for name, parts in sounds.items()}
    peak = max(1, *(np.abs(sound).max() for sound in sounds.values()))
    for name, sound in sounds.items():
        soundfile.write(options.out / f"{name}.wav", sound / peak, rate)
    plot(options.out / "spectrograms.png", sounds, rate)
    print(f"{options.out} has the model, its C, three WAV files and their spectrograms")
    return np.mean(gains)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A path may hold what the terminal cannot show.
    main()
