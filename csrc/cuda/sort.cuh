// A counting sort of samples by the pixel that anchors their cell.
//
// A plane is one image's samples of one head or offset group, and is sorted by itself. An operator
// calls `clear`, has a kernel `count` each sample, calls `scan`, and has a kernel `place` each.
// Samples of one bin end up together, in no particular order.
#pragma once

#include "cuda/elements.cuh"

namespace unihead::gpu {

inline constexpr int kNoBin = -1;  // For a sample that is left out.

struct BinCounts {
  int* counts;  // (planes, bins + 1). `scan` turns them into starts, and the last into the total.
  int64_t planes;
  int bins;

  __device__ __forceinline__ int* of(int64_t plane) const { return counts + plane * (bins + 1); }

  void clear(const Context& context) const;
  void scan(const Context& context) const;
};

template <class Record>
struct SampleSort : BinCounts {
  struct alignas(8) Ticket {
    int bin, rank;
  };

  Ticket* tickets;  // (planes, samples)
  Record* records;  // (planes, samples), sorted.
  int samples;

  // `sort_bytes` in unihead_ops/ops/_cuda.py gives the size of `workspace`.
  static SampleSort in(const Tensor<1>& workspace, int64_t planes, int64_t bins, int64_t samples) {
    require(samples <= 1 << 30, "a head may have at most 2^30 samples in an image");
    auto* tickets = static_cast<Ticket*>(workspace.data);
    auto* records = reinterpret_cast<Record*>(tickets + round_up(planes * samples, 2));
    auto* counts = reinterpret_cast<int*>(records + planes * samples);
    const auto* end = reinterpret_cast<uint8_t*>(counts + planes * (bins + 1));
    require(end <= workspace.at<uint8_t>(workspace.size[0]), "the sort's workspace is too small");
    return {{counts, planes, static_cast<int>(bins)}, tickets, records, static_cast<int>(samples)};
  }

  // Two steps, so that other work can hide the atomic's round trip.
  __device__ __forceinline__ Ticket count(int64_t plane, int bin) const {
    return {bin, bin == kNoBin ? 0 : atomicAdd(of(plane) + bin, 1)};
  }
  __device__ __forceinline__ void keep(int64_t plane, int sample, Ticket ticket) const {
    tickets[plane * samples + sample] = ticket;
  }

  __device__ __forceinline__ void place(int64_t plane, int sample, Record record) const {
    const Ticket ticket = tickets[plane * samples + sample];
    if (ticket.bin == kNoBin) return;
    records[plane * samples + of(plane)[ticket.bin] + ticket.rank] = record;
  }

  __device__ __forceinline__ int total(int64_t plane) const { return of(plane)[bins]; }

  __device__ __forceinline__ Record sorted(int64_t plane, int index) const {
    return records[plane * samples + index];
  }
};

}  // namespace unihead::gpu
