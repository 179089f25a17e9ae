#pragma once

#include "lockstep/training.h"

namespace lockstep::detail {

/// Devices that stand for cards while memory is planned. They can run nothing.
Group connect_planned_cards(const PlannedCards& cards, const GroupOptions& options);

/// What such a plan assumes.
std::string describe_assumptions();

}  // namespace lockstep::detail
