#pragma once

#include <string>
#include <utility>
#include <vector>

#include "client/trainer/cohort/cohort.h"

// What the report says about a study besides its results. No member may contain the ID of a slide
// or of a patient, or a credential.

namespace slideaug::trainer {

// A model that the study uses but that the trainer does not train.
struct ModelDescription {
  std::string usage;  // For example, "default, fold 0".
  std::string name;
  std::string architecture;
  std::string digest;  // The SHA-256 of the file.
  std::string provenance;
  bool uses_reference = false;  // Whether it was fitted to a reference cohort.
};

// A method of --augment, as it was resolved for the study's data and models.
struct MethodDescription {
  std::string name;                // The value of --augment.
  std::vector<std::string> parts;  // A lower-case noun phrase for each thing that it does.
  std::string definition;          // Complete sentences.
  std::vector<ModelDescription> models;

  void AddPart(std::string part, const std::string& sentences) {
    parts.push_back(std::move(part));
    AddSentences(sentences);
  }

  void AddSentences(const std::string& sentences) {
    definition += (definition.empty() ? "" : " ") + sentences;
  }
};

struct StudyDescription {
  std::string command_line;
  SampleKind sample_kind = SampleKind::kBag;
  CohortOptions cohort_options;
  int repeat_count = 1;
  std::vector<double> label_fractions;
  std::vector<MethodDescription> methods;  // The first is the baseline.
  std::string classifier;                  // Complete sentences.
  std::vector<ModelDescription> pretrained_models;
  std::vector<std::pair<std::string, std::string>> settings;  // Names and values.
};

}  // namespace slideaug::trainer
