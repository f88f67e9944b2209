"""How much data of each kind is taken. Anything larger is refused before work is spent on it."""

MAX_CLASSES = 10_000
MAX_COLUMNS = 10_000
MAX_CATEGORIES = 1_000  # of one column, over all sites
MAX_FEATURES = 100_000  # of a table, once its categories are spread out
MAX_NAME_BYTES = 120  # of a class, a column or a category, as UTF-8
MAX_UNIT = 16  # characters, as in mmol/l
MAX_INPUTS = 2**26  # numbers in one sample
MAX_AXES = 8  # of one sample
MAX_IMAGE_PIXELS = 80_000_000  # of one file
MAX_MASK_LABELS = 200  # of a segmentation, with the background
MAX_IMAGE_SIDE = 2_048  # of what the model sees
MAX_ROWS = 2**34  # of the whole federation; the exact moments are sized for it
MAX_MAGNITUDE = 2.0**62  # of one number, likewise
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
)
