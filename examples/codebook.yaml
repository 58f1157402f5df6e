# A complete code book for credit_data.py. The texts are illustrations, not legal advice.
version: "2027.2"
factors:
  employment:
    features: [Seniority, Job]
    code: E1
    either: Length or type of employment
    insufficient_missing: {code: E2, text: Employment could not be verified}
  Income:
    code: I1
    low: Income is too low
    insufficient_missing: {code: I2, text: Income could not be verified}
  Expenses: {code: X1, high: Expenses are too high, either: Level of expenses}
  wealth:
    features: [Assets, Debt]
    code: W1
    low: Assets are too low
    high: {code: W2, text: Existing debts are too high}
    either: Level of assets or debts
    insufficient_missing: {code: W3, text: Assets or debts could not be verified}
  Amount:
    code: L1
    high: The amount requested is too high
    either: Amount requested
  Price: {code: L2, either: Price of the purchase}
  Time: {code: L3, either: Term of the loan}
  Records: {code: R1, text: Record of arrears}
  Home:
    code: H1
    text: Type of residence
    insufficient_missing: {code: H2, text: Residence could not be verified}
