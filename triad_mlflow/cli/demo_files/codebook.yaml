# Wording for the demo's generated portfolio. A lender's own must be approved by the lender.
version: demo-3
factors:
  bureau_score:
    code: R01
    low: Credit bureau score is too low
    insufficient_missing: {code: R02, text: No credit file was found}
  annual_income: {code: R03, low: Income is too low, either: Level of income}
  loan_amount: {code: R04, high: The amount requested is too high, either: Amount requested}
  debt_to_income:
    code: R05
    high: Existing debts are high relative to income
    either: Level of debt relative to income
  card_utilization: {code: R06, high: Card balances are high relative to their limits}
  late_payments_24m: {code: R07, high: Late payments in the last two years}
  years_employed:
    code: R08
    low: Time in employment is too short
    either: Length of employment
    insufficient_missing: {code: R09, text: Employment could not be verified}
  housing: {code: R10, text: Type of housing}
  purpose: {code: R11, text: Purpose of the loan}
  branch_number: {code: R12, either: Branch at which the application was made}
