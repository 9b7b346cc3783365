"""The keys of cached blocks, and the order in which a pool reuses them."""

from tokenplane_engine.caches.block_pool import BlockPool, block_key, root_key


def test_keys_tell_apart_what_a_weak_hash_would_not():
    root = root_key("")
    blocks = [[1, 2], [2, 1], [0, 3], [1, 2 + 2**32], [1, 2 + 2**61 - 1], [12], [1, 2, 0]]
    keys = {block_key(parent, block) for block in blocks for parent in (root, root_key("a"), block_key(root, [1, 2]))}
    assert len(keys) == 3 * len(blocks)


def test_idle_blocks_past_the_limit_are_reused_before_untouched_memory():
    pool, seen = BlockPool(100, max_idle=3), set()
    for index in range(50):
        (block,) = pool.claim([], 1)
        pool.publish(block, bytes([index]))
        pool.release([block])
        seen.add(block)
    assert seen == {0, 1, 2, 3}
