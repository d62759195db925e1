// A stable sort of items by an unsigned key.
#pragma once

#include <bit>

#include "cpu/allocator.h"
#include "cpu/pool.h"

namespace tp::cpu {

template <class Key>
struct alignas(2 * sizeof(Key)) SortItem {
  Key key, index;
};

template <class Key>
class RadixSort {
 public:
  using Item = SortItem<Key>;

  // `spare` is as long as `items`. Returns whichever of the two holds the result.
  static Item* sort(Item* items, Item* spare, i64 count) {
    if (count <= kFew) return by_rank(items, spare, count);
    Key low = items[0].key, high = low;
    for (i64 i = 1; i < count; ++i) {
      low = std::min(low, items[i].key), high = std::max(high, items[i].key);
    }
    const int bits = std::bit_width(Key(high - low));
    if (bits == 0) return items;
    if (bits <= 32 && count >= 3 * bits && count <= kCached) {
      return from_low_digit(items, spare, count, low, (bits + 7) / 8);
    }
    return from_high_digit(items, spare, count, low, bits);
  }

 private:
  static constexpr i64 kFew = 16, kCached = 32768;
  static constexpr int kHighBits = 11;

  // Counting what precedes each item is quadratic, but has no branch to mispredict.
  static Item* by_rank(const Item* items, Item* sorted, int count) {
    for (int i = 0; i < count; ++i) {
      int rank = 0;
      for (int j = 0; j < i; ++j) rank += items[j].key <= items[i].key;
      for (int j = i + 1; j < count; ++j) rank += items[j].key < items[i].key;
      sorted[rank] = items[i];
    }
    return sorted;
  }

  [[gnu::noinline]] static Item* from_low_digit(Item* from, Item* to, i64 count, Key low,
                                                int digits) {
    uint32_t places[4][256] = {};
    for (i64 i = 0; i < count; ++i) {
      const uint32_t key = from[i].key - low;
#pragma GCC unroll 4
      for (int digit = 0; digit < 4; ++digit) ++places[digit][key >> 8 * digit & 255];
    }
    uint32_t totals[4] = {};
    for (int value = 0; value < 256; ++value) {
#pragma GCC unroll 4
      for (int digit = 0; digit < 4; ++digit) {
        totals[digit] += std::exchange(places[digit][value], totals[digit]);
      }
    }
    for (int digit = 0; digit < digits; ++digit, std::swap(from, to)) {
      for (i64 i = 0; i < count; ++i) {
        const Item item = from[i];
        to[places[digit][(item.key - low) >> 8 * digit & 255]++] = item;
      }
    }
    return from;
  }

  // Deals the items into buckets by their leading bits, then sorts each bucket.
  static Item* from_high_digit(Item* items, Item* dealt, i64 count, Key low, int bits) {
    const int width = std::min({bits, kHighBits, int(std::bit_width(uint64_t(count)))});
    const int shift = bits - width;
    const i64 buckets = i64(1) << width;
    const i64 parts = count > kCached ? std::min<i64>(thread_count(), count / 16384) : 1;
    const Buffer<i64> table(parts * buckets);
    const auto for_each_item = [&](auto body) {
      parallel_tasks(parts, [&](i64 part) {
        body(items + count * part / parts, items + count * (part + 1) / parts,
             table.data() + part * buckets);
      });
    };
    for_each_item([=](const Item* item, const Item* end, i64* counts) {
      std::fill_n(counts, buckets, 0);
      for (; item < end; ++item) ++counts[(item->key - low) >> shift];
    });
    for (i64 bucket = 0, total = 0; bucket < buckets; ++bucket) {
      for (i64 i = bucket; i < parts * buckets; i += buckets)
        total += std::exchange(table[i], total);
    }
    for_each_item([=](const Item* item, const Item* end, i64* places) {
      for (; item < end; ++item) dealt[places[(item->key - low) >> shift]++] = *item;
    });
    if (shift == 0) return dealt;

    const i64* ends = table.data() + (parts - 1) * buckets;
    const i64 groups = parts > 1 ? buckets : 1, group_size = buckets / groups;
    parallel_tasks(groups, [&](i64 group) {
      const i64 first = group * group_size;
      finish_buckets(dealt, items, first ? ends[first - 1] : 0, ends + first, group_size);
    });
    return dealt;
  }

  // Large buckets recurse. That leaves every item near its place, which suits insertion.
  static void finish_buckets(Item* items, Item* spare, i64 first, const i64* ends, i64 buckets) {
    i64 begin = first;
    for (i64 bucket = 0; bucket < buckets; begin = ends[bucket++]) {
      const i64 count = ends[bucket] - begin;
      if (count <= kFew) continue;
      const Item* sorted = sort(items + begin, spare + begin, count);
      if (sorted != items + begin) std::copy_n(sorted, count, items + begin);
    }
    for (i64 i = first + 1; i < begin; ++i) {
      const Item item = items[i];
      if (items[i - 1].key <= item.key) continue;
      i64 place = i;
      for (; place > first && items[place - 1].key > item.key; --place) {
        items[place] = items[place - 1];
      }
      items[place] = item;
    }
  }
};

}  // namespace tp::cpu
