// Ranks the search's results. A reader who searches usually has a task, so guides come first.
var Scorer = {
  score: ([page, , , , score]) =>
    score + ({ "how-to": 4, tutorials: 3, reference: 2, methods: 1 }[page.split("/")[0]] ?? 0),
  objNameMatch: 20,
  objPartialMatch: 1,
  objPrio: {},
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
