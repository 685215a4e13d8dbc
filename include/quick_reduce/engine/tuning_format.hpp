// The tuning cache as JSON. Every later release must read what this one writes: add fields freely, but raise
// kFormat for any other change, and keep reading the earlier formats.
#pragma once

#include <quick_reduce/engine/tuned_plans.hpp>

#include <nlohmann/json.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

using Json = nlohmann::ordered_json;

inline constexpr std::array kOperationNames{"all-reduce", "reduce-scatter", "all-gather"};

inline const char* operation_name(Operation operation) {
  return kOperationNames.at(static_cast<std::size_t>(operation));
}

/// The one of `values` whose name is in `object[field]`.
template <class Values, class Name>
auto named(const Json& object, const char* field, const Values& values, Name name_of) {
  const auto name = object.at(field).get<std::string>();
  const auto found =
      std::find_if(values.begin(), values.end(), [&](auto value) { return name == name_of(value); });
  require(found != values.end(), "'", name, "' is not a known ", field);
  return *found;
}

inline Json plan_to_json(const TunedPlan& plan) {
  const Options& options = plan.shape.options;
  Json schedule;
  if (plan.schedule) {
    schedule = {{"algorithm", to_string(plan.schedule->algorithm)},
                {"blocks", plan.schedule->blocks},
                {"threads", plan.schedule->threads},
                {"tile", plan.schedule->tile}};
  }
  return {{"dtype", to_string(plan.dtype)},    {"operation", operation_name(plan.shape.operation)},
          {"count", plan.shape.count},         {"level", to_string(plan.shape.level)},
          {"pin_codec", options.pin_codec},    {"cast", options.cast},
          {"max_blocks", options.max_blocks},  {"row_length", options.row_length},
          {"codec", to_string(plan.level)},    {"schedule", schedule},
          {"microseconds", plan.microseconds}, {"default_microseconds", plan.default_microseconds}};
}

inline TunedPlan plan_from_json(const Json& json) {
  constexpr std::array kOperations{Operation::kAllReduce, Operation::kReduceScatter, Operation::kAllGather};
  constexpr std::array kAlgorithms{Algorithm::kOneShot, Algorithm::kTwoShot, Algorithm::kPipelined};
  const auto name = [](auto value) { return to_string(value); };
  TunedPlan plan{};
  plan.dtype = named(json, "dtype", kDtypes, name);
  plan.shape.operation = named(json, "operation", kOperations, operation_name);
  json.at("count").get_to(plan.shape.count);
  plan.shape.level = named(json, "level", kLevels, name);
  json.at("pin_codec").get_to(plan.shape.options.pin_codec);
  json.at("cast").get_to(plan.shape.options.cast);
  json.at("max_blocks").get_to(plan.shape.options.max_blocks);
  json.at("row_length").get_to(plan.shape.options.row_length);
  plan.level = named(json, "codec", kLevels, name);
  if (const Json& schedule = json.at("schedule"); !schedule.is_null()) {
    plan.schedule =
        Schedule{named(schedule, "algorithm", kAlgorithms, name), schedule.at("blocks").get<int>(),
                 schedule.at("threads").get<int>(), schedule.at("tile").get<int>()};
  }
  json.at("microseconds").get_to(plan.microseconds);
  json.at("default_microseconds").get_to(plan.default_microseconds);
  return plan;
}

/// A cache's contents: the plans of any number of groups. A key says which group, and has the library's
/// version under "library". Only the plans that are asked for are interpreted, so others survive a rewrite.
class CacheDocument {
 public:
  static constexpr const char* kMarker = "quick_reduce_tuning_cache";
  static constexpr int kFormat = 1;

  /// Text that is not this release's to replace.
  struct Foreign : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  CacheDocument() : json_({{kMarker, kFormat}, {"groups", Json::array()}}) {}

  /// Throws Foreign, or else another exception if the text is a damaged cache.
  explicit CacheDocument(const std::string& text) {
    if (!may_be_one(text)) throw Foreign("is not a tuning cache");
    json_ = Json::parse(text);
    if (!json_.contains(kMarker)) throw Foreign("is not a tuning cache");
    const int format = json_.at(kMarker).get<int>();
    if (format > kFormat) throw Foreign(concat("has format ", format, ", which is from a later release"));
    require(format >= 1 && json_.at("groups").is_array(), "its header is wrong");
    for (const Json& group : json_.at("groups"))
      require(group.at("key").at("library").is_string() && group.at("plans").is_array(), "a group is wrong");
  }

  [[nodiscard]] TunedPlans plans_of(const Json& key) const {
    TunedPlans plans;
    for (const Json& group : json_.at("groups")) {
      if (!are_equal(group.at("key"), key)) continue;
      for (const Json& plan : group.at("plans")) plans.add(plan_from_json(plan));
    }
    return plans;
  }

  /// The version of a release that tuned this group, or nothing.
  [[nodiscard]] std::string release_that_tuned(Json key) const {
    for (const Json& group : json_.at("groups")) {
      key["library"] = group.at("key").at("library");
      if (are_equal(group.at("key"), key)) return key["library"].get<std::string>();
    }
    return {};
  }

  void set_plans(const Json& key, const TunedPlans& plans) {
    Json groups = Json::array();
    for (const Json& group : json_.at("groups")) {
      if (!are_equal(group.at("key"), key)) groups.push_back(group);
    }
    Json list = Json::array();
    for (const auto& entry : plans.entries()) list.push_back(plan_to_json(entry.second));
    groups.push_back({{"key", key}, {"plans", list}});
    json_["groups"] = groups;
  }

  [[nodiscard]] std::string text() const { return json_.dump(1) + "\n"; }

 private:
  /// A damaged cache has its marker, unless it was cut off or zeroed before the marker's end.
  static bool may_be_one(const std::string& text) {
    std::string visible;
    std::copy_if(text.begin(), text.end(), std::back_inserter(visible),
                 [](unsigned char letter) { return letter > ' '; });
    return text.find(kMarker) != std::string::npos || concat("{\"", kMarker).rfind(visible, 0) == 0;
  }

  /// In any order of their fields.
  static bool are_equal(const Json& a, const Json& b) {
    const auto fields = b.items();
    return a.size() == b.size() && std::all_of(fields.begin(), fields.end(), [&](const auto& field) {
             return a.value(field.key(), Json()) == field.value();
           });
  }

  Json json_;
};

}  // namespace detail
QR_END_NAMESPACE
