#include "client/trainer/cohort/cohort.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/trainer/cohort/fold_directory.h"
#include "client/trainer/tables/splits.h"
#include "core/base/files.h"
#include "tests/support/fixtures.h"

namespace slideaug::trainer {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Property;

// Eight bags named s0 to s7. The even ones have the first class.
class CohortTest : public testing::Test {
 protected:
  static constexpr int kBagCount = 8;

  CohortTest() {
    fs::create_directory(options_.root);
    for (int i = 0; i < kBagCount; ++i) AddBag(absl::StrCat("s", i));
  }

  void AddBag(const std::string& id) {
    RequireOk(WriteFile(options_.root / (id + ".csv"), {"0.5,1.5\n2.5,3.5\n"}));
  }

  Path WriteTable(const std::string& name, std::string_view text) {
    RequireOk(WriteFile(directory_ / name, {text}));
    return directory_ / name;
  }

  absl::StatusOr<Cohort> LoadWithLabels(const std::string& even_label, const std::string& odd_label,
                                        std::string_view extra_rows = "") {
    std::string text = "slide_id,case_id,site,label\n";
    for (int i = 0; i < kBagCount; ++i)
      absl::StrAppend(&text, "s", i, ",p", i, ",h", i / 4, ",", i % 2 ? odd_label : even_label,
                      "\n");
    options_.label_paths = {WriteTable("labels.csv", absl::StrCat(text, extra_rows))};
    return LoadCohort(options_, SampleKind::kBag);
  }

  static std::map<std::string, std::string> GetLabelsById(const Cohort& cohort) {
    std::map<std::string, std::string> labels;
    for (const Sample& sample : cohort.samples) labels[sample.id] = cohort.classes[sample.label];
    return labels;
  }

  Path directory_ = CreateTempDirectory();
  CohortOptions options_{.root = directory_ / "bags", .fold_count = 2};
};

TEST_F(CohortTest, MinusSignIsClassNextToPlusSignOrInClasses) {
  EXPECT_EQ(GetLabelsById(RequireOk(LoadWithLabels("-", "+"))).at("s2"), "-");
  EXPECT_THAT(RequireOk(LoadWithLabels("\u2212", "++")).classes, ElementsAre("++", "\u2212"));
  EXPECT_THAT(LoadWithLabels("-", "a").status(),
              HasInvalidArgumentError("4 listed slides have no label"));
  options_.tables.classes = {"NA", "a"};
  EXPECT_THAT(RequireOk(LoadWithLabels("NA", "a")).classes, ElementsAre("a", "NA"));
}

TEST_F(CohortTest, ClassHasItsMostFrequentSpelling) {
  AddBag("extra");
  const Cohort cohort = RequireOk(LoadWithLabels("Tum\u00e9ur", "b", "extra,p9,h0,TUME\u0301UR\n"));
  EXPECT_THAT(cohort.classes, ElementsAre("b", "Tum\u00e9ur"));
  EXPECT_EQ(GetLabelsById(cohort).at("extra"), "Tum\u00e9ur");
}

TEST_F(CohortTest, DropMissingCoversEveryKindOfMissingData) {
  AddBag("extra");
  options_.group_by_site = true;
  for (const auto& [row, expected_error] :
       {std::pair{",p9,h0,a", "labels.csv:10: the slide ID is missing"},
        {"NA,p9,h0,a", "labels.csv:10: the slide ID is missing"},
        {"absent,p9,h0,a", "have no file in"},
        {"extra,#N/A,h0,a", "have no patient ID (extra)"},
        {"extra,p9,,a", "have no site (extra)"},
        {"extra,p9,h0,n.a.", "have no label (extra)"},
        {"extra,p9,h0,[Not Available]", "have no label (extra)"}}) {
    options_.drop_missing = false;
    EXPECT_THAT(LoadWithLabels("a", "b", row).status(), HasInvalidArgumentError(expected_error));
    options_.drop_missing = true;
    const Cohort cohort = RequireOk(LoadWithLabels("a", "b", row));
    EXPECT_EQ(cohort.samples.size(), kBagCount);
    EXPECT_THAT(cohort.notes,
                Contains(Property(&CohortNote::FormatWithNames, HasSubstr(expected_error))));
  }
}

TEST_F(CohortTest, DropMissingCoversShiftedFiles) {
  Cohort cohort = RequireOk(LoadWithLabels("a", "b"));
  const Path shifted_directory = directory_ / "shifted";
  fs::copy(options_.root, shifted_directory);
  fs::remove(shifted_directory / "s3.csv");
  EXPECT_THAT(LoadShiftedCohort(shifted_directory, false, SampleKind::kBag, cohort).status(),
              HasInvalidArgumentError("(s3); --drop-missing"));
  const Cohort shifted_cohort =
      RequireOk(LoadShiftedCohort(shifted_directory, true, SampleKind::kBag, cohort));
  EXPECT_EQ(shifted_cohort.samples[2].path, shifted_directory / "s2.csv");
  EXPECT_EQ(shifted_cohort.samples[3].path, "");
}

TEST_F(CohortTest, UnusedFilesAreListed) {
  AddBag("unlisted");
  RequireOk(WriteFile(options_.root / "notes.csv", {"name,remark\nx,y\n"}));
  const Cohort cohort = RequireOk(LoadWithLabels("a", "b"));
  EXPECT_THAT(cohort.notes, Contains(Property(&CohortNote::FormatWithNames,
                                              HasSubstr("not listed in --labels (unlisted.csv)"))));
  EXPECT_THAT(cohort.skipped_files, HasSubstr("notes.csv"));
}

TEST_F(CohortTest, UnknownClassOrColumnIsRejected) {
  options_.tables.classes = {"a", "b", "c"};
  EXPECT_THAT(LoadWithLabels("a", "b").status(),
              HasInvalidArgumentError("no slide has the label 'c'; the labels are: a, b"));
  options_.tables = {.column_overrides = {.patient = "donor"}};
  options_.label_paths.clear();
  options_.split_paths = {WriteTable("splits.csv", "train_path,train_label\ns0,a\n")};
  EXPECT_THAT(LoadCohort(options_, SampleKind::kBag).status(),
              HasInvalidArgumentError("column 'donor' not found; set --patient-column"));
}

TEST_F(CohortTest, TcgaBarcodeMatchesFilesOfItsCaseSampleOrSlide) {
  for (const char* id :
       {"TCGA-AA-0001-01Z-00-DX1.5B-44", "TCGA-AA-0001-01Z-00-DX2.C9-21",
        "TCGA-AA-0002-01Z-00-DX1.7A-10", "TCGA-AA-0002-01Z-00-DX10.3F-55",
        "TCGA-AA-0003-01A-01-TS1", "TCGA-AA-0003-11A-01-TS1", "TCGA-AA-0004-01Z-00-DX1"})
    AddBag(id);
  std::map<std::string, std::string> labels =
      GetLabelsById(RequireOk(LoadWithLabels("a", "b",
                                             "tcga-aa-0001,t1,,a\n"
                                             "TCGA-AA-0002-01Z-00-DX1,t2,,b\n"
                                             "TCGA-AA-0003-11,t3,,a\n"
                                             "TCGA-AA-0004-01Z-00-DX1.0E-77.svs,t4,,b\n")));
  std::erase_if(labels, [](const auto& entry) { return entry.first.starts_with('s'); });
  EXPECT_EQ(labels, (std::map<std::string, std::string>{{"TCGA-AA-0001-01Z-00-DX1.5B-44", "a"},
                                                        {"TCGA-AA-0001-01Z-00-DX2.C9-21", "a"},
                                                        {"TCGA-AA-0002-01Z-00-DX1.7A-10", "b"},
                                                        {"TCGA-AA-0003-11A-01-TS1", "a"},
                                                        {"TCGA-AA-0004-01Z-00-DX1", "b"}}));
}

TEST_F(CohortTest, SplitTablesWithLabelsGiveOneFold) {
  for (const auto& [id_column, text] : {
           std::pair{"",
                     "train_slide_path,train_label,train_age,val_slide_path,val_label,"
                     "test_slide_path,test_label\nx/s0.pt,a,61,x/s2.pt,a,x/s4.pt,a\n"
                     "x/s1.pt,b,72,,,x/s5.pt,b\n"},
           {"scan",
            "train_scan,train_grade,val_scan,val_grade,test_scan,test_grade\ns0,a,s2,a,s4,a\n"
            "s1,b,,,s5,b\n"},
           {"", "split,label,slide\ntrain,a,s0\nTrain.,b,s1\nval,a,s2\ntest,a,s4\ntest,b,s5\n"},
       }) {
    options_.tables.column_overrides.id = id_column;
    options_.split_paths = {WriteTable("splits.csv", text)};
    const Cohort cohort = RequireOk(LoadCohort(options_, SampleKind::kBag));
    EXPECT_EQ(GetLabelsById(cohort),
              (std::map<std::string, std::string>{
                  {"s0", "a"}, {"s1", "b"}, {"s2", "a"}, {"s4", "a"}, {"s5", "b"}}));
    EXPECT_THAT(cohort.folds, ElementsAre(Fold{{{0, 1}, {2}, {3, 4}}}));
  }
}

TEST_F(CohortTest, WriteFoldsReplacesOtherFoldsOnlyWithOverwrite) {
  const Path output_directory = directory_ / "folds";
  options_.fold_count = 4;
  const Cohort four_folds = RequireOk(LoadWithLabels("a", "b"));
  options_.fold_count = 2;
  const Cohort two_folds = RequireOk(LoadWithLabels("a", "b"));
  for (int i = 0; i < 2; ++i) RequireOk(WriteFolds(four_folds, output_directory, false));
  EXPECT_THAT(WriteFolds(two_folds, output_directory, false),
              HasError(absl::StatusCode::kAlreadyExists, "pass --overwrite"));

  RequireOk(WriteFolds(two_folds, output_directory, true));
  std::set<std::string> expected_names = {
      "labels", "labels/fold-0.csv", "labels/fold-1.csv", "fold-0",
      "fold-1", "splits_0.csv",      "splits_1.csv"};
  for (int fold_index = 0; fold_index < 2; ++fold_index) {
    for (const int sample_index : two_folds.folds[fold_index][kTraining])
      expected_names.insert(absl::StrCat("fold-", fold_index, "/s", sample_index, ".csv"));
  }
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output_directory))
    names.insert(entry.path().lexically_relative(output_directory));
  EXPECT_EQ(names, expected_names);
}

}  // namespace
}  // namespace slideaug::trainer
