"""The rover's world and what its sensors see of it, in metres and radians."""

import numpy as np

LEFT, RIGHT, BOTTOM, TOP = -5.5, 5.5, -1.0, 10.0
ROBOT_RADIUS, GOAL_RADIUS, BEACON_RADIUS = 0.2, 0.7, 0.3
GOALS = np.array([[-3.5, 8.5], [0.0, 9.0], [3.5, 8.5]])
GOAL_COLOURS = np.array([[220, 50, 50], [40, 170, 70], [50, 90, 230]], dtype=np.uint8)

SCAN_RANGE = 4.0
SCAN_ANGLES = np.linspace(-1.75, 1.75, 24)
CAMERA_ROWS, CAMERA_COLUMNS = 32, 64
CAMERA_ANGLES = np.linspace(1.4, -1.4, CAMERA_COLUMNS)  # a wide lens, with the rover's left on the left
CAMERA_HEIGHT, OBSTACLE_HEIGHT, BEACON_HEIGHT = 0.6, 0.5, 3.0
MAP_PIXELS = 330


def place_obstacles(rng: np.random.Generator) -> np.ndarray:
    """(3, 3) of x, y and radius: one ahead of the dock and two beyond it, with room to pass between."""
    low = [[-0.5, 2.6, 0.5], [-2.5, 5.4, 0.4], [1.7, 5.4, 0.4]]
    high = [[0.5, 3.2, 0.8], [-1.7, 6.2, 0.7], [2.5, 6.2, 0.7]]
    return rng.uniform(low, high)


def collides(position: np.ndarray, obstacles: np.ndarray) -> bool:
    x, y = position
    inside = (
        x - ROBOT_RADIUS > LEFT
        and x + ROBOT_RADIUS < RIGHT
        and BOTTOM + ROBOT_RADIUS < y < TOP - ROBOT_RADIUS
    )
    return not inside or bool(
        (np.hypot(*(obstacles[:, :2] - position).T) < obstacles[:, 2] + ROBOT_RADIUS).any()
    )


def _rays(heading: float, angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(heading + angles), np.sin(heading + angles)], axis=1)


def _to_discs(
    position: np.ndarray, rays: np.ndarray, centres: np.ndarray, radii: np.ndarray | float
) -> np.ndarray:
    """rays (n, 2), centres (m, 2) -> distances (n, m), infinite where a ray misses."""
    offsets = centres - position
    along = rays @ offsets.T
    depth = radii**2 - (offsets**2).sum(1) + along**2
    return np.where((depth > 0) & (along > 0), along - np.sqrt(np.abs(depth)), np.inf)


def _to_walls(position: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """rays (n, 2) -> distances (n,)."""
    gaps = np.where(rays > 0, (RIGHT, TOP) - position, position - (LEFT, BOTTOM))
    return (gaps / np.maximum(np.abs(rays), 1e-9)).min(1)


def scan(position: np.ndarray, heading: float, obstacles: np.ndarray) -> np.ndarray:
    """Ranges (24,), from right to left."""
    rays = _rays(heading, SCAN_ANGLES)
    nearest = _to_discs(position, rays, obstacles[:, :2], obstacles[:, 2]).min(1)
    return np.minimum(nearest, _to_walls(position, rays)).clip(0, SCAN_RANGE)


def camera(position: np.ndarray, heading: float, obstacles: np.ndarray) -> np.ndarray:
    """The view ahead (32, 64, 3). The beacons at the goals are tall enough to show over obstacles."""
    rays = _rays(heading, CAMERA_ANGLES)
    slopes = np.linspace(0.6, -1.0, CAMERA_ROWS)[:, None]
    picture = np.empty((CAMERA_ROWS, CAMERA_COLUMNS, 3), dtype=np.uint8)
    picture[:] = np.where(slopes[..., None] > 0, (205, 225, 245), (225, 220, 205))
    nearest = np.full(picture.shape[:2], np.inf)
    beacons = _to_discs(position, rays, GOALS, BEACON_RADIUS).T
    surfaces = [
        (_to_walls(position, rays), OBSTACLE_HEIGHT, (160, 150, 135)),
        (_to_discs(position, rays, obstacles[:, :2], obstacles[:, 2]).min(1), OBSTACLE_HEIGHT, (70, 70, 75)),
        *zip(beacons, [BEACON_HEIGHT] * len(GOALS), GOAL_COLOURS, strict=True),
    ]
    for distances, height, colour in surfaces:
        heights = CAMERA_HEIGHT + slopes * np.minimum(distances, 1e6)
        seen = (heights >= 0) & (heights <= height) & (distances < nearest)
        picture[seen] = colour
        nearest = np.where(seen, distances, nearest)
    return picture


def overhead(position: np.ndarray, heading: float, obstacles: np.ndarray, goal: int) -> np.ndarray:
    """The map (330, 330, 3), with the wanted goal filled in."""
    picture = np.full((MAP_PIXELS, MAP_PIXELS, 3), 245, dtype=np.uint8)
    x = np.linspace(LEFT, RIGHT, MAP_PIXELS, dtype=np.float32)
    y = np.linspace(TOP, BOTTOM, MAP_PIXELS, dtype=np.float32)[:, None]

    def disc(centre: np.ndarray, radius: float, colour: np.ndarray | tuple[int, int, int]) -> None:
        picture[(x - centre[0]) ** 2 + (y - centre[1]) ** 2 < radius**2] = colour

    for index, centre in enumerate(GOALS):
        disc(centre, GOAL_RADIUS, GOAL_COLOURS[index])
        if index != goal:
            disc(centre, 0.85 * GOAL_RADIUS, (245, 245, 245))
    for obstacle in obstacles:
        disc(obstacle[:2], obstacle[2], (110, 110, 115))
    disc(position, ROBOT_RADIUS, (20, 20, 20))
    disc(position + ROBOT_RADIUS * _rays(heading, np.zeros(1))[0], 0.1, (240, 170, 0))
    return picture
