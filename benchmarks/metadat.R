# Write each usable data set of metadat, as effects yi and variances vi, to the folder given.
suppressMessages(library(metafor))
folder <- commandArgs(trailingOnly = TRUE)[1]

given <- function(yi, vi) data.frame(yi, vi)
odds <- function(x1, n1, x2, n2) escalc("OR", ai = x1, n1i = n1, ci = x2, n2i = n2)
cells <- function(a, b, c, d) odds(a, a + b, c, c + d)
shares <- function(x, n) escalc("PLO", xi = x, ni = n)
correlations <- function(r, n) escalc("ZCOR", ri = r, ni = n)
means <- function(measure, m1, s1, n1, m2, s2, n2) {
  escalc(measure, m1i = m1, sd1i = s1, n1i = n1, m2i = m2, sd2i = s2, n2i = n2)
}
rates <- quote(escalc("IRR", x1i = x1i, t1i = t1i, x2i = x2i, t2i = t2i))

# The data sets whose columns do not have metafor's standard names.
recipes <- alist(
  aloe2013 = escalc("PCOR", ti = tval, ni = n, mi = preds),
  axfors2021 = odds(hcq_arm_event, hcq_arm_total, control_arm_event, control_arm_total),
  bakdash2021 = given(es.z, vi.z),
  baskerville2012 = given(smd, se^2),
  bcg = cells(tpos, tneg, cpos, cneg),
  bonett2010 = escalc("ABT", ai = ai, mi = mi, ni = ni),
  bornmann2007 = odds(waward, wtotal, maward, mtotal),
  bourassa1996 = cells(lh.le, lh.re, rh.le, rh.re),
  cannon2006 = odds(ep1t, nt, ep1c, nc),
  collins1985a = odds(b.xti, nti, b.xci, nci),
  collins1985b = odds(pre.xti, pre.nti, pre.xci, pre.nci),
  curtis1998 = means("ROM", m1i, sd1i, n1i, m2i, sd2i, n2i),
  dagostino1998 = means("SMD", mt, sdt, nt, mc, sdc, nc),
  damico2009 = odds(xt, nt, xc, nc),
  debruin2009 = shares(xi, ni),
  dorn2007 = odds(x.a, n.a, x.p, n.p),
  fine1993 = odds(e2i, nei, c2i, nci),
  franchini2012 = means("MD", y1, sd1, n1, y2, sd2, n2),
  frank2008 = cells(bc.del.del, bc.ins.ins, ct.del.del, ct.ins.ins),
  gibson2002 = means("SMD", m1i, sd1i, n1i, m2i, sd2i, n2i),
  hannum2020 = shares(xi, ni),
  hartmannboyce2018 = odds(x.nrt, n.nrt, x.ctrl, n.ctrl),
  ishak2007 = given(y1i, v1i),
  kearon1998 = odds(tp, np, nn - tn, nn),
  landenberger2005 = cells(n.cbt.non, n.cbt.rec, n.ctrl.non, n.ctrl.rec),
  linde2015 = odds(resp1, n1, resp2, n2),
  linde2016 = given(lnOR, selnOR^2),
  nakagawa2007 = correlations(Correlation, SampleSize),
  normand1999 = means("MD", m1i, sd1i, n1i, m2i, sd2i, n2i),
  pignon2000 = given(OmE / V, 1 / V),
  pritz1997 = shares(xi, ni),
  stowe2010 = means("MD", y1, sd1, n1, y2, sd2, n2),
  vanhowe1999 = cells(non.pos, non.neg, cir.pos, cir.neg),
  viechtbauer2021 = odds(xTi, nTi, xCi, nCi),
  white2020 = correlations(r, n)
)
standard <- list(
  quote(given(yi, vi)), quote(odds(ai, n1i, ci, n2i)), quote(correlations(ri, ni)), rates
)

for (item in data(package = "metadat")$results[, "Item"]) {
  name <- sub("dat.", "", item, fixed = TRUE)
  data <- get(item)
  if (!is.data.frame(data)) data <- data[[1]]
  fits <- function(recipe) all(all.vars(recipe) %in% names(data))
  recipe <- Find(fits, c(recipes[names(recipes) == name], standard))
  if (is.null(recipe)) next  # Mostly networks, with one row an arm, and a duplicate of bcg.
  effects <- suppressWarnings(eval(recipe, data))
  effects <- effects[is.finite(effects$yi) & is.finite(effects$vi) & effects$vi > 0, ]
  write.csv(effects[c("yi", "vi")], file.path(folder, paste0(name, ".csv")), row.names = FALSE)
}
