"""What a report may advise. Each cure gives the exact value and gradient, and has a test of it."""

import enum


class Cure(enum.Enum):
    ANGLE = "If this is the angle between two vectors, nf.angle(a, b) gives it, even at 0 and pi."
    APPLY_WHERE = (
        "nf.apply_where(condition, fn, x{fill}) keeps the unselected side of a where out of the "
        "gradient. Discarding a value afterwards is too late: its gradient of 0 times NaN or inf "
        "is NaN."
    )
    ATAN2 = "nf.atan2(y, x) has gradient 0 at the origin."
    ATTENTION = (
        "nf.attention(query, key, value, where=mask) scores halves in float32, and gives zeros "
        "for a query with no key."
    )
    COSINE = "nf.cosine_similarity(a, b) takes zero, tiny and huge vectors."
    CROSS_ENTROPY = (
        "nf.cross_entropy(logits, target, where=mask) takes masked classes, and gives 0 when "
        "every target is ignored."
    )
    DIVIDE = "If a term whose divisor is 0 should count as 0, nf.divide_no_nan(x, y) is that x / y."
    ENTROPY = "nf.entropy_from_logits(x, where=mask) is -sum(p * log(p)), with masked classes."
    INVERSE_SOFTPLUS = "nf.inverse_softplus(x) is log(exp(x) - 1)."
    KL = "nf.kl_divergence_from_logits(p_logits, q_logits) takes classes that both sides mask."
    KL_ESTIMATE = (
        "nf.kl_estimate(log_p, log_q) is exp(d) - 1 - d for d = log_q - log_p, in float32."
    )
    LOG1MEXP = "nf.log1mexp(x) is log(1 - exp(x)), accurate up to x = 0."
    LOG_COSH = "nf.log_cosh(x) is log(cosh(x)), and -2 * nf.log_cosh(x) is log(1 - tanh(x)**2)."
    LOG_NDTR = (
        "If this is the logarithm of a normal distribution's mass below z, nf.log_ndtr(z) gives it "
        "in both tails. The mass above z is nf.log_ndtr(-z)."
    )
    LOG_NDTR_INTERVAL = (
        "If this is the logarithm of a normal distribution's mass between two points, "
        "nf.log_ndtr_interval(lo, hi) gives it, in a far tail too."
    )
    LOG_RISING_FACTORIAL = "nf.log_rising_factorial(x, n) is lgamma(x + n) - lgamma(x)."
    LOG_SIGMOID = "nf.log_sigmoid(x) is log(sigmoid(x)); nf.log_sigmoid(-x) is log(1 - sigmoid(x))."
    LOG_SOFTMAX = (
        "nf.log_softmax(x) is log(softmax(x)) with no probability formed, and -inf for an "
        "all-masked row. nf.log_prob(x, index) gives one class of each row."
    )
    LOG_SOFTPLUS = "nf.log_softplus(x) is log(softplus(x))."
    LOGADDEXP = "nf.logaddexp(x, y) is log(exp(x) + exp(y)), for any x and y."
    LOGCUMSUMEXP = "nf.logcumsumexp(x) is log(cumsum(exp(x))), for any x."
    LOGSUMEXP = "nf.logsumexp(x) is log(sum(exp(x))), with gradient 0 for an all-masked row."
    MATRIX_LOG = "nf.matrix_log(a) is V log(L) V.T, with its gradient at repeated eigenvalues."
    MATRIX_RSQRT = "nf.matrix_rsqrt(a) is V L**-0.5 V.T, with its gradient at repeated eigenvalues."
    MATRIX_SQRT = "nf.matrix_sqrt(a) is V sqrt(L) V.T, with its gradient at repeated eigenvalues."
    MEAN = (
        "nf.mean(x, where=mask), or with weights=, does not overflow, and is 0 where nothing is "
        "left to average."
    )
    MISSING_DATA = (
        "If it marks missing data, leave those entries out before computing with them, as in "
        "nf.mean(nf.apply_where(known, fn, x, y), where=known)."
    )
    MULTIPLY = "0 times a mask's infinity is NaN. nf.multiply_no_nan(masked, w) is 0 where w is 0."
    NORM = "nf.norm(x) is sqrt(sum(x * x)) with no square formed, and has gradient 0 at 0."
    NORMALIZE = "nf.normalize(x) is x / norm(x), for tiny and huge x too. A zero vector stays 0."
    ONE_ENTRY = (
        "If a row has one entry, as a last batch may, correction=1 divides 0 by 0. nf.std, nf.var "
        "and nf.standardize give 0 there. Pass on your own correction."
    )
    PATCH = (
        "This is inside a library. nanproof.torch.patch(model) makes its softmax, attention and "
        "losses take rows that are masked throughout."
    )
    POLAR = (
        "nf.polar(a) is U @ Vh, with its gradient at repeated singular values. With proper=True it "
        "is the nearest rotation."
    )
    POWER = (
        "nf.power(x, p) has gradient 0 at x = 0, where a power between 0 and 1 has no derivative."
    )
    RMS_NORMALIZE = "nf.rms_normalize(x, eps=eps) is x / sqrt(mean(x * x) + eps), with no overflow."
    ROTATION_MATRIX = (
        "If this turns a rotation vector into its matrix, nf.rotation_matrix(v) does so with the "
        "true gradient at v = 0."
    )
    ROTATION_VECTOR = (
        "If this is the angle of a rotation matrix, nf.rotation_vector(m) is the axis times that "
        "angle, with the true gradient at no rotation."
    )
    SIGMOID = "exp(nf.log_sigmoid(x)) is both 1 / (1 + exp(-x)) and exp(x) / (1 + exp(x))."
    SOFTMAX = (
        "nf.softmax(x, where=mask) is exp(x) / sum(exp(x)), for any x, and gives zeros for an "
        "all-masked row."
    )
    SOFTPLUS = "nf.softplus(x) is log(1 + exp(x))."
    SQRT = "nf.sqrt(x) has gradient 0 at 0, where the root has no derivative."
    STANDARDIZE = (
        "nf.standardize(x) is (x - mean) / std, and 0 for a constant row, as is "
        "nf.divide_no_nan(x - mean, nf.std(x)). Pass on your own correction and eps."
    )
    STD = "nf.std(x) has gradient 0 for a constant row. Pass on your own correction."
    TEMPERATURE = (
        "Pass the logits unscaled: nf.softmax(x, temperature=t) is softmax(x / t) with no "
        "overflow. nf.log_softmax and nf.cross_entropy take a temperature too."
    )
    XLOGY = "nf.xlogy(x, y) is x * log(y), and 0 where x is 0. nf.xlogx(x) is x * log(x)."
